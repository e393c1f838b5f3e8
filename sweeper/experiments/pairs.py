"""Making a job's pairs without searching them. The model is loaded only to rank targets."""

from collections.abc import Iterator

import polars as pl

from sweeper.config.job import Job
from sweeper.execution.stage import Stage
from sweeper.experiments.base import Experiment
from sweeper.experiments.stages import rank_targets
from sweeper.planning.planner import plan_from_source
from sweeper.planning.resolved_job import resolve_job


class PairsExperiment(Experiment[pl.DataFrame]):
    """Its result is the pairs as a new run would store them."""

    kind = "pairs"

    def __init__(self, job: Job) -> None:
        self._job = job

    def validate(self) -> None:
        self._plan = plan = plan_from_source(resolve_job(self._job))
        self._ranking, self.warnings = rank_targets(plan), plan.warnings
        if plan.ranks_targets:
            self.replica_spec = plan.resolved.make_replica_spec(plan.longest_pair)

    def stages(self) -> Iterator[Stage]:
        yield self._ranking

    def result(self) -> pl.DataFrame:
        return self._plan.pairs(self._ranking.results)
