"""The types that all other packages share, and the runner that batches their work."""
