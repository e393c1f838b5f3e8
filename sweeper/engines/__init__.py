"""Engines push token ids through a model. They know nothing of search."""
