"""A sweep: the search for each pair's shortest prompt. It is new, resumed, extended or repeated."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sweeper.config.record import read_job
from sweeper.core.errors import InputError, RunError
from sweeper.core.problem import Tokens
from sweeper.data.pair_frame import describe_pairs
from sweeper.execution.stage import Stage
from sweeper.experiments.base import Experiment
from sweeper.experiments.controls import ControlsExperiment
from sweeper.experiments.self_audit import SelfAuditExperiment
from sweeper.experiments.stages import rank_targets, search_pairs
from sweeper.planning import resume
from sweeper.planning.plan import describe_targets
from sweeper.planning.planner import plan_from_source
from sweeper.planning.request import RunRequest, require_out
from sweeper.planning.resolved_job import resolve_job
from sweeper.planning.resume import plan_from_run
from sweeper.results.run import RunResults
from sweeper.search.climb import SEARCH_VERSION
from sweeper.store.attempt_log import Snapshot
from sweeper.store.budget import BudgetSchedule
from sweeper.store.columns import to_parquet
from sweeper.store.directory import RunDirectory
from sweeper.store.manifest import ENCODING_VERSION, DifferentJob
from sweeper.store.migrations import warn_before_repeating
from sweeper.store.outcomes import Completion
from sweeper.store.reader import StoredRun

log = logging.getLogger(__name__)


class SweepExperiment(Experiment[str]):
    """Its result is the run's folder."""

    kind = "sweep"

    def __init__(self, request: RunRequest) -> None:
        self._request = request

    def validate(self) -> None:
        request = self._request
        self.directory = RunDirectory(require_out(request.job), self.kind)
        resumed, origin = self.directory.stored, request.origin
        self._repeated = None if _is_same_run(origin, resumed) else origin
        earlier = [run for run in (self._repeated, resumed) if run is not None]
        self._basis = earlier[-1] if earlier else None
        """The run whose rows are kept."""
        self._make_plan(earlier)
        if self._repeated is not None:
            self._check_repeat(self._repeated, resumed)
        self._grows = not earlier or self._plan.pair_count > earlier[-1].pairs("row").height
        self._budget_fields = self._plan_budgets(resumed)
        self.replica_spec = self.resolved.make_replica_spec(self._plan.longest_pair)
        self.warnings = self._plan.warnings

    def stages(self) -> Iterator[Stage]:
        if self._plan.ranks_targets:
            self.writer.lease.figures = {"pairs_to_come": self._plan.pair_count}
        yield (ranking := rank_targets(self._plan))
        self._save(ranking.results)
        del self._plan, self._basis, ranking  # a million rows are worth giving back
        yield from search_pairs(self.resolved, self.writer, "pairs")
        self.writer.save({"extends": None})

    def children(self) -> Iterator[Experiment[Any]]:
        if self.resolved.job.asks_for_texts:
            yield ControlsExperiment(require_out(self.resolved.job), self.resolved)
        if self.resolved.job.audit:
            yield SelfAuditExperiment(RunResults(require_out(self.resolved.job)), self.resolved)

    def handle_child_error(self, child: Experiment[Any], error: InputError | RunError) -> None:
        if not isinstance(child, SelfAuditExperiment):
            raise error
        log.warning("The run is finished and stored, but its audit is not. %s", error)

    def result(self) -> str:
        return require_out(self.resolved.job)

    def _make_plan(self, earlier: list[StoredRun]) -> None:
        request, first = self._request, earlier[0] if earlier else None
        stored = first.manifest if first else None
        resolved = resolve_job(
            request.job, stored, request.loaded, request.defaults, request.default_tries
        )
        for run in earlier:
            with self._explain_difference(run):
                resume.check_same_job(resolved, run, targets=describe_targets(request.job))
                resume.check_budget(resolved, run, is_repeated=run is self._repeated)
        if first is None:
            plan, self._encoding = (
                plan_from_source(resolved, None, request.records),
                ENCODING_VERSION,
            )
        else:
            plan, self._encoding = plan_from_run(
                resolved, first, request.reads_source, bool(self._repeated), request.records
            )
        for run in earlier:
            with self._explain_difference(run):
                plan = resume.keep_stored_rows(plan, run)
        self._plan, self.resolved = plan, plan.resolved

    def _plan_budgets(self, resumed: StoredRun | None) -> dict[str, Any]:
        """Return the manifest's new `budgets`, and as `extends` the curve to show meanwhile."""
        budget, earlier = self.resolved.budget, self._repeated or resumed
        schedule = (
            earlier.manifest.schedule.end_at(budget) if earlier else BudgetSchedule((budget,))
        )
        if resumed is None:
            return {"budgets": schedule.limits}
        if self._grows or resumed.manifest.budget != budget.limit:
            return {
                "budgets": schedule.limits,
                "extends": Completion(Snapshot(resumed)).shown.extent,
            }
        return {}

    def _save(self, ranked: Mapping[Tokens, list[int]]) -> None:
        plan, basis, job = self._plan, self._basis, self.resolved.job
        old = basis.manifest if basis else None
        fields = self.resolved.make_manifest_fields() | self._budget_fields
        fields["encoding"] = self._encoding
        fields["dataset_commit"] = plan.dataset_commit or (old.dataset_commit if old else None)
        old_job = (old.job if old else None) or {}
        if old_job.get("model") == fields["job"]["model"]:
            fields["job"]["revision"] = old_job["revision"]  # a branch stays pinned by its name
        if basis and old and not self._grows:
            rows, pairs = old.identity["pairs"], None if self.writer.stored else basis.pairs_file
            pairs = resume.renew_own_columns(basis, plan) or pairs
            fields |= {"states": old.states, "growth": old.growth}
            fields["local_paths"] = old.local_paths | fields["local_paths"]
            if job.pairs.file and not read_job(old).pairs.file:
                # A copy of sampled pairs must not hide how they were sampled.
                fields["job"] |= {key: old_job[key] for key in ("pairs", "limit")}
        else:
            frame = plan.pairs(ranked)
            rows = describe_pairs(frame)
            pairs = to_parquet(resume.number_added_rows(basis, frame) if basis else frame)
            fields |= {"states": plan.states, "growth": old.growth + 1 if old else 0}
        kind_keys = {"pairs": rows, "targets": describe_targets(job)}
        fields["identity"] = resume.make_identity(self.resolved, old) | kind_keys
        self.writer.save(fields, pairs)

    @contextmanager
    def _explain_difference(self, run: StoredRun) -> Iterator[None]:
        try:
            yield
        except DifferentJob as error:
            if run is not self._repeated:
                raise
            raise InputError(
                f"This would not repeat {run.folder}: {error.difference}. "
                "For another job, give a job file or flags without the folder."
            ) from None

    def _check_repeat(self, origin: StoredRun, resumed: StoredRun | None) -> None:
        if resumed is not None:
            had = resumed.manifest.schedule
            wanted = origin.manifest.schedule.end_at(self.resolved.budget)
            if not wanted.begins_with(had):
                change = f"budget was {had.format_limits()} and is now {wanted.format_limits()}"
                raise DifferentJob(resumed.folder, change)
            if resumed.manifest.layout != origin.manifest.layout:
                raise DifferentJob(resumed.folder, "its template has other fixed tokens")
            return
        warn_before_repeating(origin.folder, origin.manifest)
        versions = Snapshot(origin).frame(["search_version"])["search_version"].drop_nulls()
        if others := sorted(set(versions) - {SEARCH_VERSION}):
            log.warning(
                "%s was searched by version %d of the search, and this is version %d. The repeat "
                "can find other witnesses.",
                origin.folder,
                others[0],
                SEARCH_VERSION,
            )


def _is_same_run(first: StoredRun | None, second: StoredRun | None) -> bool:
    """Tell whether two folders hold one run. A copy of it, or another path to it, counts."""
    if first is None or second is None:
        return False
    keys = ("run_id", "created", "pairs_digest", "budgets")
    return all(getattr(first.manifest, key) == getattr(second.manifest, key) for key in keys)
