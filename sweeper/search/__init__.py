"""Searches propose prompts; they never call the model. See docs/python.md."""

from sweeper.search.interface import Context, Gradient, Neighbours, Score, Search

__all__ = ["Context", "Gradient", "Neighbours", "Score", "Search"]
