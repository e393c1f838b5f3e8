"""Runs an audit on the replicas."""

from collections.abc import Mapping
from typing import Any

from actors.cluster import check_outlives_job
from actors.session import Session
from sweeper.core.errors import RunError
from sweeper.results.run import Run
from sweeper.work.audit import Audit
from sweeper.work.sweep import Sweep


def audit(
    run: Run, sample: int, factor: float, hardware: Mapping[str, Any], session: Session
) -> dict[str, Any]:
    """`hardware` holds job keys that replace the run's own."""
    check_outlives_job(run.location)
    work = Audit(run, sample, factor, hardware)
    if work.pairs.height:
        session.prepare(work.setting, work.longest_pair)
        retry_seconds = work.setting.job.runtime.store_retry_seconds
        with work.destination.writing(retry_seconds, session.stop) as writer:
            work.save(writer)
            session.run(Sweep(work.setting, writer), "pairs audited", writer.lease)
        if failures := Run(work.out).status()["failures"]:
            raise RunError(
                f"Row {failures[0]['row']} failed in the audit: {failures[0]['error']} "
                "The same command tries it again."
            )
    return work.result()
