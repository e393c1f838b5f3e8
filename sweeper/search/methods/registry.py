"""Finds a search by its name."""

from collections.abc import Callable

from sweeper.core.user_code import find_function
from sweeper.search.interface import Search
from sweeper.search.methods.baseline import random
from sweeper.search.methods.openings import openings, shorten
from sweeper.search.methods.paper import gcg, greedy
from sweeper.search.methods.refine import refine, scan
from sweeper.search.methods.surrogate import surrogate

BUILT_IN: dict[str, Callable[..., Search]] = {
    search.__name__: search
    for search in (greedy, gcg, openings, refine, surrogate, shorten, scan, random)
}
BANKED = "surrogate"
"""The search that needs the token bank."""
JUDGED_AT_THE_END = ("greedy", "gcg")
"""Algorithm 1 tests only a rung's final prompt. Every other search ends at its first witness."""


def find_method(name: str, search_path: str | None = None) -> Callable[..., Search]:
    """Find a built-in search, or import a `module:function`."""
    return BUILT_IN.get(name) or find_function(name, search_path)
