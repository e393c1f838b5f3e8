"""Finds a search by its name."""

import importlib
from collections.abc import Callable

from sweeper.search.interface import Search
from sweeper.search.openings import openings, shorten
from sweeper.search.paper import gcg, greedy
from sweeper.search.refine import refine, scan

BUILT_IN: dict[str, Callable[..., Search]] = {
    search.__name__: search for search in (greedy, gcg, openings, refine, shorten, scan)
}
JUDGED_AT_THE_END = ("greedy", "gcg")
"""Algorithm 1 tests only a rung's final prompt. Every other search ends at its first witness."""


def find_method(name: str) -> Callable[..., Search]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    module, _, function = name.partition(":")
    found: Callable[..., Search] = getattr(importlib.import_module(module), function)
    return found
