"""Finds a search by its name."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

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
    """`module:function` is looked for in `search_path`, then as Python looks for any module."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    module, _, function = name.partition(":")
    search: Callable[..., Search] = getattr(_module(module, search_path), function)
    return search


@cache
def _module(name: str, search_path: str | None) -> ModuleType:
    # The module may import others that lie beside it.
    sys.path += [path for path in (os.getcwd(), search_path) if path and path not in sys.path]
    importlib.invalidate_caches()
    file = Path(search_path or "", *name.split(".")).with_suffix(".py")
    if search_path is None or not file.is_file():
        return importlib.import_module(name)
    # Under a name of its own, since two jobs in one process may each have a my_search.py.
    spec = importlib.util.spec_from_file_location(f"{name}_{abs(hash(file)):x}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
