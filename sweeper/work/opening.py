"""From a request to a sweep that is ready to work: new, resumed, extended or repeated."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.pairs.frame import described
from sweeper.planning.growth import grown, keeping_rows
from sweeper.planning.plan import plan_from_source, targets_of
from sweeper.planning.request import Request
from sweeper.planning.setting import make_setting
from sweeper.planning.stored_ids import plan_again
from sweeper.search.climb import SEARCH_VERSION
from sweeper.store.budgets import ending_at, in_words, shared_levels
from sweeper.store.columns import to_parquet
from sweeper.store.destination import Destination
from sweeper.store.manifest import ENCODING_VERSION, DifferentJob
from sweeper.store.migrations import warn_before_repeating
from sweeper.store.snapshot import Snapshot
from sweeper.store.stored import StoredRun
from sweeper.store.writer import Writer
from sweeper.work.rebudgeting import check_budget, extension

log = logging.getLogger(__name__)


class Opening:
    """Making one does every check and changes nothing; `save` then writes what was decided."""

    def __init__(self, request: Request, out: str) -> None:
        self.destination = Destination(out, "sweep")
        target, origin = self.destination.stored, request.origin
        self._repeated = None if _same_run(origin, target) else origin
        known = [run for run in (self._repeated, target) if run is not None]
        self._basis = known[-1] if known else None
        """The run whose rows are kept."""
        first = known[0].manifest if known else None
        setting = make_setting(request.job, first, request.loaded, request.defaults)
        for run in known:
            with self._compared_with(run):
                setting.check_resumes(run, targets=targets_of(request.job))
                check_budget(setting, run)
        if known:
            self.plan, self._encoding = plan_again(
                setting, known[0], request.reads_source, bool(self._repeated), request.records
            )
        else:
            self.plan = plan_from_source(setting, None, request.records)
            self._encoding = ENCODING_VERSION
        self.setting = self.plan.setting
        for run in known:
            with self._compared_with(run):
                self.plan = keeping_rows(self.plan, run)
        if self._repeated is not None:
            self._check_repeat(self._repeated, target)
        self._grows = not known or self.plan.pair_count > known[-1].pairs("row").height
        self._budgets: dict[str, Any] = {}
        if target is None:
            self._budgets = {"budgets": self._budgets_to_repeat() or [setting.budget]}
        elif self._grows or target.manifest["budget"] != setting.budget:
            self._budgets = extension(target, setting.budget, self._budgets_to_repeat())

    def save(self, writer: Writer, ranked: Mapping[Tokens, list[int]]) -> None:
        """`ranked` has the results of the plan's `ranking`."""
        basis, target = self._basis, self.destination.stored
        old = basis.manifest if basis else None
        fields, pairs = self.setting.description() | self._budgets, None
        commit = self.plan.dataset_commit or (old and old["dataset_commit"])
        fields |= {"encoding": self._encoding, "dataset_commit": commit}
        if old and old["job"]["model"] == fields["job"]["model"]:
            fields["job"]["revision"] = old["job"]["revision"]  # a branch stays pinned by its name
        if basis and not self._grows:
            rows = basis.manifest["identity"]["pairs"]
            fields |= {key: basis.manifest[key] for key in ("states", "growth")}
            if self.setting.job.pairs.file and not basis.manifest["job"]["pairs"]["file"]:
                # A copy of sampled pairs must not hide how they were sampled.
                fields["job"] |= {key: basis.manifest["job"][key] for key in ("pairs", "limit")}
            fields["local_paths"] = basis.manifest["local_paths"] | fields["local_paths"]
            pairs = None if target else basis.pairs_file
        else:
            frame = self.plan.pairs(ranked)
            rows, pairs = described(frame), to_parquet(grown(basis, frame) if basis else frame)
            fields |= {"states": self.plan.states, "growth": old["growth"] + 1 if old else 0}
        own = {"pairs": rows, "targets": targets_of(self.setting.job)}
        fields["identity"] = self.setting.identity(old) | own
        writer.save(fields, pairs)

    @contextmanager
    def _compared_with(self, run: StoredRun) -> Iterator[None]:
        try:
            yield
        except DifferentJob as error:
            if run is not self._repeated:
                raise
            raise InputError(
                f"This would not repeat {run.folder}: {error.difference}. "
                "For another job, give a job file or flags without the folder."
            ) from None

    def _budgets_to_repeat(self) -> list[int | None]:
        run = self._repeated
        return ending_at(run.manifest["budgets"], self.setting.budget) if run else []

    def _check_repeat(self, origin: StoredRun, target: StoredRun | None) -> None:
        if target is not None:
            had, wanted = target.manifest["budgets"], self._budgets_to_repeat()
            if shared_levels(had, wanted) < len(had):
                change = f"budget was {in_words(had)} and is now {in_words(wanted)}"
                raise DifferentJob(target.folder, change)
            if target.manifest["layout"] != origin.manifest["layout"]:
                raise DifferentJob(target.folder, "its template has other fixed tokens")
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


def _same_run(one: StoredRun | None, other: StoredRun | None) -> bool:
    """A copy of a run, or another path to it, is that run."""
    keys = ("run_id", "created", "pairs_digest", "budgets")
    return bool(one and other and all(one.manifest[key] == other.manifest[key] for key in keys))
