"""The built-in searches. A new one is a generator here, and a line in `registry.py`."""
