"""A model's files, its vocabulary, the hardware that it needs, and loading it."""
