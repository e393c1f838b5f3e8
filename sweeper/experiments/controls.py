"""Controls: texts of random tokens, searched as a run's own texts were. None should compress."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from sweeper.execution.stage import Stage
from sweeper.experiments.bank_stage import borrow_bank
from sweeper.experiments.base import Experiment
from sweeper.experiments.stages import search_pairs
from sweeper.planning.plan import Plan
from sweeper.planning.planner import plan_of_one
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.results.compression import choose_control_lengths, locate_controls
from sweeper.results.run import RunResults
from sweeper.store.columns import to_parquet
from sweeper.store.directory import RunDirectory


class ControlsExperiment(Experiment[None]):
    """It lies in a folder inside the sweep's, and leaves that sweep's curve alone."""

    kind = "controls"

    def __init__(self, sweep_location: str, resolved: ResolvedJob) -> None:
        self._sweep_location, self._resolved = sweep_location, resolved

    def validate(self) -> None:
        sweep = RunResults(self._sweep_location)
        if lengths := choose_control_lengths(sweep):
            self._sweep_manifest = sweep.stored.manifest
            self._resolved = borrow_bank(self._resolved, sweep.stored)
            self._plan = plan_random_texts(self._resolved, lengths)
            self.directory = RunDirectory(locate_controls(sweep), self.kind)
            self.replica_spec = self._resolved.make_replica_spec(self._plan.longest_pair)

    def stages(self) -> Iterator[Stage]:
        if self.directory is None:
            return
        sweep, fields = self._sweep_manifest, self._resolved.make_manifest_fields()
        fields |= {"identity": sweep.identity, "budgets": sweep.budgets}
        self.writer.save(fields, None if self.writer.stored else to_parquet(self._plan.pairs({})))
        yield from search_pairs(self._resolved, self.writer, "controls")

    def result(self) -> None:
        """The sweep's readers find the controls in its folder."""


def plan_random_texts(resolved: ResolvedJob, lengths: Sequence[int]) -> Plan:
    rng, vocabulary = np.random.default_rng([resolved.job.seed, 2]), resolved.vocabulary
    tokens = np.setdiff1d(
        vocabulary.ids, [*vocabulary.special, *resolved.constraints.goal.stop_ids]
    )
    plans = [plan_of_one(resolved, "", rng.choice(tokens, length).tolist()) for length in lengths]
    rows = pl.concat(plan.rows for plan in plans).drop("row").with_row_index("row")
    return replace(plans[0], rows=rows)
