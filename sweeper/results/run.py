"""Reading a run folder, finished or not."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import polars as pl

from sweeper.core.errors import InputError, JudgeError, format_suggestion
from sweeper.data.pair_frame import FRAME_COLUMNS
from sweeper.results import audit as audits
from sweeper.results.audit import AuditFindings
from sweeper.results.curves import (
    UntriedLength,
    curve,
    find_untried,
    list_points,
    split_curve,
)
from sweeper.results.derived import add_derived_columns, contains_target, spells_target
from sweeper.results.status import (
    Extension,
    FailedRow,
    Status,
    make_starting_status,
    summarise_live,
)
from sweeper.search.effort import PHRASE_TOKENS
from sweeper.store import lease, outcomes
from sweeper.store.attempt_log import Snapshot
from sweeper.store.columns import (
    EXPLANATION_COLUMNS,
    EXPORT_COLUMNS,
    INPUT_COLUMNS,
    OWN,
    select_with_own,
)
from sweeper.store.folder import Folder, describe_error, open_folder
from sweeper.store.kinds import KINDS
from sweeper.store.outcomes import Completion, RunView
from sweeper.store.reader import read_manifest, read_run
from sweeper.store.study import refuse_a_study

_IS_ATTEMPT = pl.col("model_tokens").is_not_null()  # other rows of the log only record a decision
_FAILURES_SHOWN = 10
CHUNK_ROWS = 50_000
"""How many pairs are in memory at once where a table is streamed."""


def read_status(location: str) -> Status:
    """Read a run's status, also while its targets are still being ranked and it cannot be opened."""
    with suppress(OSError):
        folder = open_folder(location)
        live = lease.read_live_figures(folder)
        if live and "pairs_to_come" in live and read_manifest(folder) is None:
            return make_starting_status(live)
    return RunResults(location).status()


def read_witness_rows(run: "RunResults") -> pl.DataFrame:
    """Read whether each of the curve's witnesses gives its target away, in far less memory.

    Only the first of each length is sure to have its texts.
    """
    shown, texts, chunks = run._completion.shown, ["prompt_ids", "prompt", "said", "typeable"], []
    witnesses = outcomes.read_witnesses(run._snapshot, shown.extent.levels, texts)
    for chunk in run._stream_rows(("row", "y", "y_ids", "y_any", "y_any_ids"), [witnesses]):
        rows = chunk.filter("in_curve", pl.col("k") > 0)
        leaks = rows.select(
            "row", "k", contains_target=contains_target(), spells_target=spells_target(rows)
        )
        firsts = rows.filter(pl.col("k").is_first_distinct()).select("row", "y", *texts)
        chunks.append(leaks.join(firsts, on="row", how="left", maintain_order="left"))
    return pl.concat(chunks)


def _take_snapshot(folder: Folder, is_live: bool) -> Snapshot:
    while True:
        if (stored := read_run(folder)) is None:
            refuse_a_study(folder)
            state = "is still starting" if is_live else "is not a run folder"
            raise InputError(f"{folder} {state}: it has no manifest.json.")
        if refusal := KINDS[stored.manifest.kind].how_to_read:
            raise InputError(f"{folder} {refusal}")
        snapshot = Snapshot(stored)
        # If the run has grown or been upgraded meanwhile, its newest parts look like a stranger's.
        now = (read_manifest(folder) if snapshot.strangers else None) or stored.manifest
        if (now.run_id, now.pairs_digest) == (stored.manifest.run_id, stored.manifest.pairs_digest):
            snapshot.warn_of_faults()
            return snapshot


class RunResults:
    """Reads a run's tables and status, as they stood when it was opened. `Run` adds the plots."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        try:
            folder = open_folder(location)
            self._live = lease.read_live_figures(folder)
            self._snapshot = _take_snapshot(folder, self._live is not None)
            self._ending = lease.read_last_ending(folder)
        except OSError as error:
            raise InputError(f"Cannot read {location}: {describe_error(error)}.") from None
        self.stored, self._completion = self._snapshot.run, Completion(self._snapshot)
        self.location = str(folder)
        self.manifest: dict[str, Any] = self.stored.manifest.to_json()

    def pairs(self) -> pl.DataFrame:
        """Return the input, one row a pair."""
        return select_with_own(
            self.stored.pairs(*INPUT_COLUMNS, *self.stored.own_columns), INPUT_COLUMNS
        )

    def results(self) -> pl.DataFrame:
        """Return what `sweeper export` writes: one row a pair, in input order.

        Until a raised budget is finished, witnesses and costs are those of the curve's budget.
        """
        return pl.concat(self.stream_results(), rechunk=True)

    def stream_results(self) -> Iterator[pl.DataFrame]:
        """Yield the rows of `results` a chunk at a time."""
        columns = (*INPUT_COLUMNS, *FRAME_COLUMNS, *self.stored.own_columns)
        details = outcomes.read_details(self._snapshot, self._completion.shown.extent.levels)
        now = pl.lit(self._completion.current.by_pair["status"]).gather(pl.col("order"))
        for chunk in self._stream_rows(columns, details):
            rows = add_derived_columns(chunk, self.stored.manifest).with_columns(
                status=pl.when(now == "pending").then(now).otherwise("status"),
                verified=pl.col("k").is_not_null() & self._was_searched,
            )
            yield select_with_own(rows, EXPORT_COLUMNS)

    def select_curve_rows(self, *columns: str) -> pl.DataFrame:
        """Return a few columns of the `results` that the curve uses, without holding the others."""
        return pl.concat(rows.filter("in_curve")[list(columns)] for rows in self.stream_results())

    def attempts(self) -> pl.DataFrame:
        """Return one row for each rung that was climbed. `row` is the first input row of its pair."""
        return self._join_attempts(self._read_distinct_pairs())

    def stream_attempts(self) -> Iterator[pl.DataFrame]:
        """Yield the rows of `attempts` a chunk at a time. Each chunk takes a pass over the log."""
        chunks = self._read_distinct_pairs().iter_slices(max(1, CHUNK_ROWS // 2))  # a pair has many
        return map(self._join_attempts, chunks)

    def stream_curve_attempts(self, *columns: str) -> Iterator[pl.DataFrame]:
        """Yield columns of the log for the attempts under the curve's budgets, as they were made."""
        names, levels = list({"model_tokens", *columns}), self._completion.shown.extent.levels
        for part in self._snapshot.frames(names, levels=levels):
            yield part.filter(_IS_ATTEMPT).select(columns)

    def curve(self, by: str | None = None) -> pl.DataFrame:
        """Return k, epsilon, low and high, over the finished prefix of the seeded order.

        `by` is a column of the export. Each of its values then has a curve, and its count of `pairs`.
        """
        shown = self._completion.shown
        if by is None:
            return self._compute_curve(shown)
        # The user's own `source`, say, is what they mean.
        own = self.stored.own_columns
        known = {name: name for name in (*EXPORT_COLUMNS, *own.values())}
        known |= {column.removeprefix(OWN): name for column, name in own.items()}
        if by not in known:
            hint = format_suggestion(str(by), own.values() or known)
            raise InputError(f"{self.location} has no column '{by}'. {hint}")
        rows = self.select_curve_rows(*dict.fromkeys(("state_id", "k", "status", known[by])))
        return split_curve(rows, rows[known[by]].alias(by), self._list_lengths(shown))

    def status(self) -> Status:
        """Return what `sweeper status --json` prints."""
        audit = self._summarise_largest_audit()  # first, so that its rows and these never add up
        current, shown = self._completion.current, self._completion.shown
        rows = self._read_rows(current, "row", "state_id")
        used = (rows if shown is current else self._read_rows(shown, "state_id")).filter("in_curve")
        counts = dict.fromkeys(outcomes.STATUSES, 0) | dict(rows["status"].value_counts().rows())
        spent = int(current.by_pair["model_tokens"].sum()) + int(rows["setup_tokens"].sum())
        makers = pl.concat(
            map(pl.DataFrame.unique, self._snapshot.frames(["engine", "search_version"]))
        )
        so_far: Extension | None = None
        if shown is not current:
            points = list_points(self._compute_curve(current))
            so_far = {"curve": points, "curve_pairs": int(current.in_curve.sum())}
        return {
            "pairs": rows.height,
            "states": rows["state_id"].n_unique(),
            "reached": counts["reached"],
            "not_reached": counts["not_reached"],
            "pending": counts["pending"],
            "failed": counts["failed"],
            "model_tokens": spent if self._was_searched else None,
            "withdrawn_tokens": self._snapshot.count_withdrawn_tokens(),
            "analysis_tokens": sum(
                int(part["analysis_tokens"].sum())
                for part in self._snapshot.frames(["analysis_tokens"])
            ),
            "budget": self.stored.manifest.budget,
            "budgets": list(self.stored.manifest.budgets),
            "tries": self._read_tries(),
            "goal": self.stored.describe_goal(),
            "curve": list_points(curve(used, self._list_lengths(shown))),
            "untried": self._find_untried(shown, used),
            "curve_pairs": used.height,
            "curve_budgets": self.stored.manifest.budgets[: shown.extent.levels],
            "extension": so_far,
            "epsilon_1_lower_bound": used.select(pl.mean("proved_unreachable_k1")).item(),
            "audit": audit,
            **summarise_live(self._live),
            "ended": self._read_ending(counts),
            "engines": sorted(set(makers["engine"].drop_nulls())),
            "search_versions": sorted(set(makers["search_version"].drop_nulls())),
            "failures": self._list_failures(rows.filter(status="failed").head(_FAILURES_SHOWN)),
            "damaged_parts": [part.name for part in self._snapshot.damaged],
            "stranger_parts": [part.name for part in self._snapshot.strangers],
        }

    def compare_with_audit(self, audit: "RunResults | None") -> AuditFindings:
        """Return what an audit of this run says of it. There is none where no pair could get shorter."""
        rows, lengths = self.read_outcome_rows(), self._list_lengths(self._completion.shown)
        if audit is None:
            return audits.summarise_audit(
                rows, lengths, rows.clear(), {"factor": None, "budget": None}
            )
        effort = audits.describe_effort(audit.stored.manifest, audit._read_tries())
        # A pair whose judge raised was not searched to its end, so it would make the curve look tight.
        searched = audit.read_outcome_rows("status").filter(pl.col("status") != "failed")
        return audits.summarise_audit(rows, lengths, searched, effort)

    def read_outcome_rows(self, *more: str) -> pl.DataFrame:
        """Return the curve's rows with little more than their k and their cost, in far less memory."""
        rows = self._read_rows(
            self._completion.shown, "row", "pair_id", *{*more} & {*INPUT_COLUMNS}
        )
        columns = ("row", "pair_id", "k", "proved_unreachable_k1", "model_tokens", *more)
        return rows.select(columns).filter(rows["in_curve"])

    def share_bank(self) -> pl.Series:
        """Return by `order` what each pair pays for the token bank."""
        share = outcomes.share_bank(self.stored.manifest, self._completion.shown.extent.levels)
        orders = pl.select(order=pl.int_range(len(self.stored.pair_ids)))
        return orders.with_columns(share=share.cast(pl.Int64))["share"]

    def has_only_judge_failures(self) -> bool:
        """Whether every pair that failed would fail again, because its judge raised."""
        failed = self._completion.current.by_pair.filter(status="failed")
        return bool(failed["error"].str.starts_with(JudgeError.__name__).all())

    def name_derived_run(self, directory: str, name: str) -> str:
        """Name the folder of an audit or a transfer, which holds only for the results as they now are."""
        return f"{self.location}/{directory}/{name}-{self._results_hash}"

    def list_derived_runs(self, directory: str) -> list[str]:
        """List the folders that `name_derived_run` has named for these very results."""
        names = sorted(self.stored.folder.names(directory))
        return [f"{self.location}/{directory}/{n}" for n in names if n.endswith(self._results_hash)]

    @cached_property
    def _results_hash(self) -> str:
        # An audit holds only for the results that it sampled from, and the budget that it multiplied.
        digest = hashlib.sha256(str(self.stored.manifest.budgets).encode())
        rows = self.read_outcome_rows()["row", "pair_id", "k", "proved_unreachable_k1"]
        for number, chunk in enumerate(rows.iter_slices()):
            digest.update(chunk.write_csv(include_header=not number).encode())
        return digest.hexdigest()[:16]

    def _summarise_largest_audit(self) -> AuditFindings | None:
        """Summarise the largest finished audit of these very results. One that was asked for goes first."""
        finished = []
        for location in self.list_derived_runs(audits.DIRECTORY):
            with suppress(InputError):  # it is only just starting
                audit = RunResults(location)
                statuses = audit._completion.current.by_pair["status"]
                done = int((statuses != "failed").sum())
                if done and "pending" not in statuses and audit.has_only_judge_failures():
                    record = audit.stored.manifest.audit
                    assert record is not None, "every audit records its factor"
                    size = record.factor * done
                    finished.append((record.of == "budget", size, location, audit))
        return self.compare_with_audit(max(finished)[-1]) if finished else None

    def _read_tries(self) -> dict[str, int] | None:
        """Read which budget stands for tries. It `grows` where some pair has a long target."""
        tries: dict[str, int] | None = self.stored.manifest.identity.get("tries")
        return tries | {"grows": True} if tries and self._has_long_targets() else tries

    def _has_long_targets(self) -> bool:
        parts = self._snapshot.frames(["target_tokens"])
        return any((part["target_tokens"] >= PHRASE_TOKENS).any() for part in parts)

    @property
    def _was_searched(self) -> bool:
        return not self.stored.manifest.is_imported

    def _read_ending(self, counts: dict[str, int]) -> str | None:
        if self._live is not None:
            return None
        if not counts["pending"]:
            return "failed" if counts["failed"] else "done"
        return None if self._ending == "done" else self._ending

    def _list_failures(self, rows: pl.DataFrame) -> list[FailedRow]:
        if rows.is_empty():
            return []
        keep = self._mark_orders(rows)
        last = self._snapshot.frame(["order", "traceback"], keep).unique("order", keep="last")
        joined = rows.join(last, on="order", maintain_order="left")
        return cast(list[FailedRow], joined.select("row", "error", "traceback").to_dicts())

    def _compute_curve(self, view: RunView) -> pl.DataFrame:
        return curve(self._read_rows(view, "state_id").filter("in_curve"), self._list_lengths(view))

    def _find_untried(self, view: RunView, rows: pl.DataFrame) -> list[UntriedLength]:
        columns = ["order", "k", "reached", "model_tokens"]
        parts = self._snapshot.frames(columns, levels=view.extent.levels)
        lengths = self.stored.manifest.lengths if self._was_searched else ()
        skips = self.stored.manifest.skips_lengths
        return find_untried(
            rows, (part.filter(pl.col("model_tokens") > 0) for part in parts), lengths, skips
        )

    def _list_lengths(self, view: RunView) -> list[int]:
        return sorted({*self.stored.manifest.lengths, *view.by_pair["k"].drop_nulls().unique()})

    def _read_rows(self, view: RunView, *names: str, span: slice | None = None) -> pl.DataFrame:
        rows = self.stored.pairs(*names, "order", "setup_tokens", rows=span)
        cost = pl.col("model_tokens") + pl.col("setup_tokens")
        return rows.hstack(view.by_pair.drop("order")[rows["order"]]).with_columns(
            in_curve=view.in_curve if span is None else view.in_curve[span],
            model_tokens=pl.when(self._was_searched).then(cost),
        )

    def _stream_rows(
        self, columns: Sequence[str], details: Sequence[pl.DataFrame]
    ) -> Iterator[pl.DataFrame]:
        """Yield the shown rows a chunk at a time, each with what the `details` hold for its `order`."""
        shown = self._completion.shown
        for start in range(0, len(shown.in_curve), CHUNK_ROWS):
            rows = self._read_rows(shown, *columns, span=slice(start, start + CHUNK_ROWS))
            is_wanted = pl.col("order").is_in(rows["order"].implode())
            for more in details:
                rows = rows.join(
                    more.filter(is_wanted), on="order", how="left", maintain_order="left"
                )
            yield rows

    def _read_distinct_pairs(self) -> pl.DataFrame:
        pairs = self.stored.pairs("row", "pair_id", "order")
        return pairs.filter(pl.col("order").is_first_distinct()).sort("row")

    def _join_attempts(self, pairs: pl.DataFrame) -> pl.DataFrame:
        budgets = pl.Series(self.stored.manifest.budgets, dtype=pl.Int64)
        attempts = (
            self._snapshot.frame(keep=self._mark_orders(pairs))
            .filter(_IS_ATTEMPT)
            .with_columns(budget=pl.lit(budgets).gather(pl.col("level")))
            .drop(
                "pair_id",
                "witness_k",
                "budgets",
                "level",
                "awaits_explanation",
                *EXPLANATION_COLUMNS,
            )
        )
        # Rows of the log that are no attempt have taken numbers too.
        number = pl.int_range(pl.len(), dtype=pl.UInt32).over("order")
        return pairs.join(attempts, on="order").sort("row", "attempt").with_columns(attempt=number)

    def _mark_orders(self, rows: pl.DataFrame) -> pl.Series:
        """Return for each `order` of the run whether these rows have it."""
        return pl.repeat(False, len(self.stored.pair_ids), eager=True).scatter(rows["order"], True)
