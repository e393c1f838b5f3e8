"""A whole sweep: check the job, open or create its folder, and drive it to the end."""

import os
from collections.abc import Mapping
from typing import Any

import polars as pl

from actors.cluster import check_outlives_job
from actors.session import Session
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.job.config import Job
from sweeper.planning import advice
from sweeper.planning.plan import Plan, make_plan
from sweeper.planning.request import Request, make_request
from sweeper.results.run import Run
from sweeper.search.shared_scan import starts_with_a_scan
from sweeper.store.lease import Lease
from sweeper.work.opening import Opening
from sweeper.work.scans import Scans
from sweeper.work.sweep import Sweep
from sweeper.work.workload import TaskList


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
    if (out := request.job.out) is None:
        raise InputError("Say where the run goes: --out DIR, or 'out' in the job.")
    check_outlives_job(out)
    _work(request, out, session)
    return Run(out)


def _work(request: Request, out: str, session: Session) -> None:
    opening = Opening(request, out)
    setting, retry_seconds = opening.setting, request.job.runtime.store_retry_seconds
    session.prepare(setting, opening.plan.longest_pair)
    with opening.destination.writing(retry_seconds, session.stop) as writer:
        advice.give(opening.plan.advice)
        if opening.plan.ranks_targets:
            writer.lease.figures = {"pairs_to_come": opening.plan.pair_count}
        opening.save(writer, _ranked(opening.plan, session, writer.lease))
        del opening  # a million rows are worth giving back
        most_slots = 2 if setting.ladder.has_long_rungs else None  # a kill loses all open rungs
        pairs = Sweep(setting, writer)
        if starts_with_a_scan(setting.ladder, setting.rules, setting.budget):
            session.run(Scans(pairs), "states scanned", writer.lease, most_slots)
        session.run(pairs, "pairs", writer.lease, most_slots)
        writer.save({"extends": None})


def make_pairs(job: Job) -> pl.DataFrame:
    """A job's pairs. Replicas start only if the targets are ranked."""
    plan = make_plan(job)
    with Session() as session:
        if plan.ranks_targets:
            session.prepare(plan.setting, plan.longest_pair)
        return plan.pairs(_ranked(plan, session, None))


def _ranked(plan: Plan, session: Session, lease: Lease | None) -> dict[Tokens, list[int]]:
    ranking = TaskList(plan.setting.rules, plan.ranking())
    session.run(ranking, "states ranked", lease)
    return ranking.results
