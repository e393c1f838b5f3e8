"""Measures how far prompts can steer a language model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeper.analysis import compare, plot_comparison, select_runs
    from sweeper.api import Searcher, reach
    from sweeper.config.job import Job
    from sweeper.core.errors import InputError, RunError
    from sweeper.execution.progress import Progress
    from sweeper.experiments.reach import Reach
    from sweeper.experiments.score import Trial
    from sweeper.run import Run, open_run

__all__ = [
    "InputError",
    "Job",
    "Progress",
    "Reach",
    "Run",
    "RunError",
    "Searcher",
    "Trial",
    "compare",
    "open_run",
    "plot_comparison",
    "reach",
    "select_runs",
]

# Imported on first use: reading a run needs no torch, and the engines need no Polars.
_MODULES = {
    "InputError": "core.errors",
    "RunError": "core.errors",
    "Job": "config.job",
    "Progress": "execution.progress",
    "Run": "run",
    "open_run": "run",
    "Reach": "experiments.reach",
    "Trial": "experiments.score",
    "compare": "analysis",
    "plot_comparison": "analysis",
    "select_runs": "analysis",
    "Searcher": "api",
    "reach": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sweeper' has no attribute '{name}'")
    return getattr(importlib.import_module(f"sweeper.{_MODULES[name]}"), name)
