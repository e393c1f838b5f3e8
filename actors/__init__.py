"""All that runs on Ray."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actors.sweep import run_sweep

__all__ = ["run_sweep"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a replica's process does not load the driver's libraries.
    if name != "run_sweep":
        raise AttributeError(f"module 'actors' has no attribute '{name}'")
    from actors.sweep import run_sweep

    return run_sweep
