"""An audit: a larger effort on a sample of a finished run's pairs, to see what the run missed."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from sweeper.config.job import LONGEST_FAST_K
from sweeper.config.record import read_identity, read_job, restore_job
from sweeper.core.errors import InputError, RunError
from sweeper.execution.stage import Stage
from sweeper.experiments.bank_stage import borrow_bank
from sweeper.experiments.base import Experiment
from sweeper.experiments.stages import search_pairs
from sweeper.planning.plan import Plan
from sweeper.planning.resolved_job import ResolvedJob, resolve_job
from sweeper.planning.resume import check_same_job, make_identity
from sweeper.results.audit import (
    DIRECTORY,
    AuditFindings,
    draw_sample,
)
from sweeper.results.run import RunResults
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.ladders import Ladder
from sweeper.store.budget import Budget
from sweeper.store.columns import to_parquet
from sweeper.store.directory import RunDirectory
from sweeper.store.manifest import AuditRecord, DifferentJob

if TYPE_CHECKING:
    from sweeper.model.in_memory import ModelDescription

_SCAN_SHARE = 0.1  # of a pair's budget
log = logging.getLogger(__name__)

_MAY_DIFFER = ("strategy", "seed", "max_k", "tries", "targets")


class AuditExperiment(Experiment[AuditFindings]):
    """Searches a sample of a run's pairs again, in a folder inside the run's."""

    kind = "audit"
    _ladders: Mapping[str, Ladder] | None = None

    def __init__(
        self,
        run: RunResults,
        sample: int,
        factor: float,
        overrides: Mapping[str, Any],
        loaded: "ModelDescription | None" = None,
    ) -> None:
        """`overrides` are job keys that replace the run's own, such as those of its hardware."""
        self._run, self._sample, self._factor = run, sample, factor
        self._overrides, self._loaded = overrides, loaded

    def validate(self) -> None:
        run, sample, factor = self._run, self._sample, self._factor
        if not isinstance(sample, int | np.integer) or sample < 1:
            raise InputError(f"The sample is a number of pairs, 1 or more; got {sample!r}.")
        if not isinstance(factor, int | float | np.number) or not 1 <= factor < 1e9:
            raise InputError(
                f"--factor multiplies the budget, and should be 1 or more; got {factor!r}."
            )
        sample, self._factor = int(sample), np.asarray(factor).item()
        self._rows = _read_finished_rows(run)
        drawn = draw_sample(self._rows, sample, read_job(run.stored.manifest).seed)
        self._pairs, self._record = self._copy_pairs(drawn), AuditRecord(factor=self._factor)
        out = self._name_folder(f"{len(drawn)}x{factor:g}")
        self._resolved = borrow_bank(self._resolve_job({**self._overrides, "out": out}), run.stored)
        if self._pairs.height:
            self._open_folder(out)

    def stages(self) -> Iterator[Stage]:
        if self.directory is None:
            return
        fields = self._resolved.make_manifest_fields()
        fields["identity"] = make_identity(self._resolved, self._run.stored.manifest)
        fields["audit"] = self._record
        self.writer.save(fields, None if self.writer.stored else to_parquet(self._pairs))
        yield from search_pairs(self._resolved, self.writer, "pairs audited", self._ladders)

    def result(self) -> AuditFindings:
        audit = RunResults(self.location) if self.location else None
        failures = audit.status()["failures"] if audit else []
        # A judge would raise again. Its pair is left out of the sample.
        if audit and failures and audit.has_only_judge_failures():
            log.warning("In the audit, on row %s: %s", failures[0]["row"], failures[0]["error"])
        elif failures:
            raise RunError(
                f"The audit failed on row {failures[0]['row']} of the export: {failures[0]['error']} "
                "The same command tries it again."
            )
        return self._run.compare_with_audit(audit)

    def _copy_pairs(self, drawn: pl.DataFrame) -> pl.DataFrame:
        order = pl.col("order").rank("dense") - 1
        return (
            self._run.stored.pairs(rows=pl.col("row").is_in(drawn["row"].implode()))
            .with_columns(order=order, place=order, growth=pl.lit(0, pl.UInt32), setup_tokens=0)
            .cast({"setup_tokens": pl.Int64})
        )

    def _name_folder(self, effort: str) -> str:
        return self._run.name_derived_run(DIRECTORY, effort)

    def _open_folder(self, location: str) -> None:
        self.directory = RunDirectory(location, self.kind)
        longest = Plan(self._resolved, self._pairs, []).longest_pair
        self.replica_spec = self._resolved.make_replica_spec(longest)

    def _resolve_job(self, overrides: Mapping[str, Any]) -> ResolvedJob:
        stored, manifest = self._run.stored, self._run.stored.manifest
        # Whatever the run's ladder was, `fast` is the search that finds most for its tokens.
        fixed = {"strategy": "fast", "ladder": None, "seed": read_job(manifest).seed + 1}
        fixed |= {"max_k": min(max(manifest.lengths), LONGEST_FAST_K), "retry_failed": True}
        resolved = resolve_job(
            restore_job(manifest, {**fixed, **overrides}), manifest, self._loaded
        )
        identity = read_identity(manifest)
        try:
            check_same_job(resolved, stored, **{key: identity.get(key) for key in _MAY_DIFFER})
        except DifferentJob as error:
            raise InputError(f"This would not audit {stored.folder}: {error.difference}.") from None
        if changed := sorted({*fixed, "budget"} & {*overrides}):
            raise InputError(
                f"An audit sets '{changed[0]}' itself. For more effort, raise --factor."
            )
        return _multiply_budget(resolved, self._factor)


def _multiply_budget(resolved: ResolvedJob, factor: float) -> ResolvedJob:
    ladder, limit = resolved.ladder, resolved.budget.limit
    assert isinstance(ladder, FastLadder) and limit is not None
    tries = ladder.tries and ladder.tries.times(factor)
    return replace(
        resolved,
        ladder=replace(ladder, tries=tries, scan_share=_SCAN_SHARE),
        budget=Budget.of(math.ceil(limit * factor), asdict(tries) if tries else None),
    )


def _read_finished_rows(run: RunResults) -> pl.DataFrame:
    if run.stored.manifest.is_imported:
        raise InputError(
            f"{run.location} was imported, and has no model or budget to search with again. "
            "Give its table to 'sweeper run --pairs', and compare the two in a report."
        )
    if run.stored.manifest.kind == AuditExperiment.kind:
        raise InputError(f"{run.location} is an audit. Name the run that holds it.")
    rows = run.results()
    if pending := rows.filter(status="pending").height:
        raise InputError(
            f"{run.location} has {pending:,} pairs pending. Finish it first: sweeper run {run.location}"
        )
    return rows
