"""A whole sweep: check the job, open or create its folder, and drive it to the end."""

import os
from collections.abc import Mapping
from typing import Any

import polars as pl

from actors.cluster import check_outlives_job
from actors.session import Session
from sweeper.job.config import Job
from sweeper.planning.plan import make_plan
from sweeper.planning.request import Request, make_request, out_of
from sweeper.results.run import Run
from sweeper.work.opening import Opening
from sweeper.work.sweeping import ranked, sweep_opened


def run_sweep(
    job: Job | Mapping[str, Any] | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
) -> Run:
    """Run a job to its end, or resume it. `job` is a `Job`, its keys, a job file or a run folder.

    `out` overrides the job's own; with a run folder, it is where that run is repeated. Raises
    `InputError` for bad input, and `RunError` if the run cannot finish. Pairs that failed are no
    error: the run's `status()` counts them.
    """
    request = make_request(job, {} if out is None else {"out": out})
    with Session() as session:
        return sweep(request, session)


def sweep(request: Request, session: Session) -> Run:
    return sweep_opened(opened(request), session)


def opened(request: Request) -> Opening:
    check_outlives_job(out := out_of(request.job))
    return Opening(request, out)


def make_pairs(job: Job) -> pl.DataFrame:
    """A job's pairs. Replicas start only if the targets are ranked."""
    plan = make_plan(job)
    with Session() as session:
        if plan.ranks_targets:
            session.prepare(plan.setting, plan.longest_pair)
        return plan.pairs(ranked(plan, session, None))
