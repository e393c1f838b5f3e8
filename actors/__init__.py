"""All that runs on Ray."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeper import Job, Run

__all__ = ["run_sweep"]


def run_sweep(
    job: "Job | Mapping[str, Any] | str | os.PathLike[str]",
    out: str | os.PathLike[str] | None = None,
) -> "Run":
    """Run a job to its end, or resume it. `job` is a `Job`, its keys, a job file or a run folder.

    `out` overrides the job's own; with a run folder, it is where that run is repeated. Raises
    `InputError` for bad input, and `RunError` if the run cannot finish. Pairs that failed are no
    error: the run's `status()` counts them.
    """
    # Imported here, so that a cluster's nodes do not load the driver's libraries.
    from actors.executor import RayExecutor
    from sweeper import open_run
    from sweeper.experiments.base import run_experiment
    from sweeper.experiments.sweep import SweepExperiment
    from sweeper.planning.request import make_request

    request = make_request(job, {} if out is None else {"out": out})
    with RayExecutor() as executor:
        return open_run(run_experiment(SweepExperiment(request), executor))
