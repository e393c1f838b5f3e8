"""A whole sweep: check the job, open or create its folder, and drive it to the end."""

import os
from collections.abc import Mapping
from typing import Any

import polars as pl

from actors.cluster import check_outlives_job
from actors.session import Session
from sweeper.core.problem import Tokens
from sweeper.job.config import Job
from sweeper.planning import advice
from sweeper.planning.plan import Plan, make_plan
from sweeper.planning.request import Request, make_request, out_of
from sweeper.planning.setting import Setting
from sweeper.results.run import Run
from sweeper.search.shared_scan import starts_with_a_scan
from sweeper.store.lease import Lease
from sweeper.store.writer import Writer
from sweeper.work.controls import controls_for
from sweeper.work.inner import InnerSweep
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
    return sweep_opened(opened(request), session)


def opened(request: Request) -> Opening:
    check_outlives_job(out := out_of(request.job))
    return Opening(request, out)


def sweep_opened(opening: Opening, session: Session) -> Run:
    setting, retry_seconds = opening.setting, opening.setting.job.runtime.store_retry_seconds
    session.prepare(setting, opening.plan.longest_pair)
    with opening.destination.writing(retry_seconds, session.stop) as writer:
        advice.give(opening.plan.advice)
        if opening.plan.ranks_targets:
            writer.lease.figures = {"pairs_to_come": opening.plan.pair_count}
        opening.save(writer, ranked(opening.plan, session, writer.lease))
        del opening  # a million rows are worth giving back
        _climb(setting, writer, "pairs", session)
        writer.save({"extends": None})
    run = Run(out_of(setting.job))
    if controls := controls_for(run, setting):
        sweep_inside(controls, "controls", session)
    return run


def sweep_inside(inner: InnerSweep, unit: str, session: Session) -> None:
    session.prepare(inner.setting, inner.longest_pair)
    retry_seconds = inner.setting.job.runtime.store_retry_seconds
    with inner.destination.writing(retry_seconds, session.stop) as writer:
        inner.save(writer)
        _climb(inner.setting, writer, unit, session)


def _climb(setting: Setting, writer: Writer, unit: str, session: Session) -> None:
    most_slots = 2 if setting.ladder.has_long_rungs else None  # a kill loses all open rungs
    pairs = Sweep(setting, writer)
    if starts_with_a_scan(setting.ladder, setting.rules, setting.budget):
        session.run(Scans(pairs), "states scanned", writer.lease, most_slots)
    session.run(pairs, unit, writer.lease, most_slots)


def make_pairs(job: Job) -> pl.DataFrame:
    """A job's pairs. Replicas start only if the targets are ranked."""
    plan = make_plan(job)
    with Session() as session:
        if plan.ranks_targets:
            session.prepare(plan.setting, plan.longest_pair)
        return plan.pairs(ranked(plan, session, None))


def ranked(plan: Plan, session: Session, lease: Lease | None) -> dict[Tokens, list[int]]:
    ranking = TaskList(plan.setting.rules, plan.ranking())
    session.run(ranking, "states ranked", lease)
    return ranking.results
