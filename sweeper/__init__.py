"""Measures how far prompts can steer a language model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeper.config import Job
    from sweeper.errors import InputError, RunError
    from sweeper.run import Run, open_run
    from sweeper.single import Reach, reach

__all__ = ["InputError", "Job", "Reach", "Run", "RunError", "open_run", "reach"]

# Imported on first use: reading a run needs no torch, and the engines need no Polars.
_MODULES = {
    "InputError": "errors",
    "RunError": "errors",
    "Job": "config",
    "Run": "run",
    "open_run": "run",
    "Reach": "single",
    "reach": "single",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sweeper' has no attribute '{name}'")
    return getattr(importlib.import_module(f"sweeper.{_MODULES[name]}"), name)
