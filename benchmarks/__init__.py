"""The commands that make the figures in docs/performance.md."""
