"""A whole sweep: check the job, open or create its folder, and drive it to the end."""

import os
from collections.abc import Mapping
from typing import Any

import polars as pl

from actors.cluster import check_outlives_job
from actors.replica import Loader
from actors.session import Session
from sweeper.core.errors import InputError
from sweeper.job.config import Job
from sweeper.job.jobfile import load_job
from sweeper.planning.plan import Plan, make_plan
from sweeper.results.run import Run
from sweeper.store import manifest as manifests
from sweeper.store.lease import Lease
from sweeper.store.writer import inspect_folder, writing
from sweeper.work.sweep import Sweep
from sweeper.work.workload import TaskList


def run_sweep(
    job: Job | Mapping[str, Any] | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
) -> Run:
    """Run a job to its end, or resume it. `job` is a `Job`, its keys, or a job file.

    `out` overrides the job's own. Raises `InputError` for bad input, and `RunError` if the run
    cannot finish. Pairs that failed are no error: the run's `status()` counts them.
    """
    checked = load_job(job, {} if out is None else {"out": out})
    return sweep(checked)


def sweep(job: Job, loader: Loader | None = None) -> Run:
    if job.out is None:
        raise InputError("Say where the run goes: --out DIR, or 'out' in the job.")
    check_outlives_job(job.out)
    _work(job, job.out, loader)
    return Run(job.out)


def _work(job: Job, out: str, loader: Loader | None) -> None:
    folder, stored = inspect_folder(out)
    if stored is not None:
        manifests.check_kind(folder, stored, "sweep")
    plan = make_plan(job, stored)
    setting, identity = plan.setting, plan.identity(stored)
    if stored is not None:
        manifests.check_same_job(folder, stored, identity)
        manifests.check_budget(folder, stored, setting.budget)
    with Session(setting, plan.longest_pair, loader) as session:
        session.check()
        with writing(folder, stored, job.runtime.store_retry_seconds, session.stop) as writer:
            if stored is None:
                fields = {"kind": "sweep", "identity": identity, **setting.description()}
                if plan.ranks_targets:
                    writer.lease.figures = {"pairs_to_come": plan.pair_count}
                pairs = _pairs(plan, session, writer.lease)
                stored = writer.persist(lambda: manifests.create_run(folder, pairs, fields))
                del pairs
            elif stored["budget"] != setting.budget:
                raised = {"budget": setting.budget}
                stored = {**stored, **raised, "job": {**stored["job"], **raised}}
                writer.persist(lambda: manifests.write_manifest(folder, stored))
            del plan  # a million rows are worth giving back
            workload = Sweep(setting, manifests.read_pairs(folder, stored), writer)
            most_slots = 2 if setting.ladder.has_long_rungs else None  # a kill loses all open rungs
            session.run(workload, "pairs", writer.lease, most_slots)


def make_pairs(job: Job) -> pl.DataFrame:
    """A job's pairs. Replicas start only if the targets are ranked."""
    plan = make_plan(job)
    with Session(plan.setting, plan.longest_pair) as session:
        return _pairs(plan, session, None)


def _pairs(plan: Plan, session: Session, lease: Lease | None) -> pl.DataFrame:
    ranking = TaskList(plan.rank_tasks())
    session.run(ranking, "states ranked", lease)
    return plan.pairs(ranking.results)
