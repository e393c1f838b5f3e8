"""Measures how far prompts can steer a language model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeper.core.errors import InputError, RunError
    from sweeper.job.config import Job
    from sweeper.results.run import Run, open_run
    from sweeper.work.reach import Reach
    from sweeper.work.searcher import Searcher, reach

__all__ = ["InputError", "Job", "Reach", "Run", "RunError", "Searcher", "open_run", "reach"]

# Imported on first use: reading a run needs no torch, and the engines need no Polars.
_MODULES = {
    "InputError": "core.errors",
    "RunError": "core.errors",
    "Job": "job.config",
    "Run": "results.run",
    "open_run": "results.run",
    "Reach": "work.reach",
    "Searcher": "work.searcher",
    "reach": "work.searcher",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sweeper' has no attribute '{name}'")
    return getattr(importlib.import_module(f"sweeper.{_MODULES[name]}"), name)
