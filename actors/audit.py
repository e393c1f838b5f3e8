"""Runs an audit on the replicas."""

from collections.abc import Mapping
from typing import Any

from actors.cluster import check_outlives_job
from actors.session import Session
from sweeper.core.errors import RunError
from sweeper.results.run import Run
from sweeper.work.audit import Audit
from sweeper.work.sweeping import sweep_inside


def audit(
    run: Run, sample: int, factor: float, hardware: Mapping[str, Any], session: Session
) -> dict[str, Any]:
    """`hardware` holds job keys that replace the run's own."""
    check_outlives_job(run.location)
    work = Audit(run, sample, factor, hardware)
    if work.sweep.pairs.height:
        sweep_inside(work.sweep, "pairs audited", session)
        if failures := Run(work.out).status()["failures"]:
            raise RunError(
                f"Row {failures[0]['row']} failed in the audit: {failures[0]['error']} "
                "The same command tries it again."
            )
    return work.result()
