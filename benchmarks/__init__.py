"""Benchmarks, one command each. docs/performance.md has their commands and figures."""
