"""Reading a run folder, finished or not."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.pairs.frame import FRAME_COLUMNS
from sweeper.results.coverage import Untried, find_untried
from sweeper.results.curves import curve
from sweeper.results.derived import add_derived_columns
from sweeper.results.target_leakage import contains_target, spells_target
from sweeper.search.effort import LONG_TARGET
from sweeper.store import lease, outcomes
from sweeper.store.completion import Completion, RunView
from sweeper.store.folder import Folder, describe_error, open_folder
from sweeper.store.kinds import KINDS
from sweeper.store.reader import read_manifest, read_run
from sweeper.store.snapshot import Snapshot
from sweeper.store.study import refuse_a_study

PAIR_COLUMNS = ("row", "pair_id", "state_id", "x0_ids", "y_ids", "x0", "y", "source")
LATER_PAIR_COLUMNS = ("messages", "y_any_ids", "y_any", "y_weights")
"""They come last in a table, so that the others keep their places."""
_OUTCOME_COLUMNS = (
    *("status", "k", "prompt_ids", "prompt", "method", "base_loss", "base_rank", "loss", "margin"),
    *("verified", "contains_target", "model_tokens", "typeable", "proved_unreachable_k1"),
    *("in_curve", "error", "input_ids", "probability", "said_ids", "said"),
    *("nearest_prompt_ids", "nearest_margin", "nearest_matched"),
)
_LATEST_COLUMNS = ("spells_target", "compression", "prompt_bits")
_FAILURES_SHOWN = 10


def read_status(location: str) -> dict[str, Any]:
    """Read a run's status, also while its targets are still being ranked and it cannot be opened."""
    with suppress(OSError):
        folder = open_folder(location)
        live = lease.live_figures(folder)
        if live and "pairs_to_come" in live and read_manifest(folder) is None:
            counts = ("states", "model_tokens", "withdrawn_tokens", "curve_pairs")
            lists = ("budgets", "curve", "curve_budgets", "failures", "engines", "search_versions")
            return {
                **dict.fromkeys((*counts, *outcomes.STATUSES), 0),
                **dict.fromkeys(("pairs", "pending"), live["pairs_to_come"]),
                **dict.fromkeys(("budget", "tries", "epsilon_1_lower_bound", "extension")),
                **dict.fromkeys(("ended", "goal")),
                **{name: [] for name in (*lists, "untried", "damaged_parts", "stranger_parts")},
                **_summarise_live(live),
            }
    return RunResults(location).status()


def read_witness_rows(run: "RunResults") -> pl.DataFrame:
    """Read the curve's rows with k ≥ 1, in a few of the export's columns and far less memory."""
    shown = run._completion.shown
    columns = ["prompt_ids", "prompt", "said", "typeable"]
    witnesses = outcomes.read_witnesses(run._snapshot, shown.extent.levels, columns)
    rows = run._read_rows(shown, "row", "y", "y_ids", "y_any", "y_any_ids")
    rows = rows.filter("in_curve", pl.col("k") > 0).join(
        witnesses, on="order", maintain_order="left"
    )
    return rows.with_columns(contains_target=contains_target(), spells_target=spells_target(rows))


def _summarise_live(live: dict[str, Any] | None) -> dict[str, Any]:
    names = ("replicas_waiting", "replicas_lost", "tokens_per_second", "seconds_left")
    figures = live or {}
    return {
        "running": live is not None,
        "replicas": figures.get("replicas", 0),
        **{name: figures.get(name) for name in names},
    }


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
            self._live = lease.live_figures(folder)
            self._snapshot = _take_snapshot(folder, self._live is not None)
            self._ending = lease.last_ending(folder)
        except OSError as error:
            raise InputError(f"Cannot read {location}: {describe_error(error)}.") from None
        self.stored, self._completion = self._snapshot.run, Completion(self._snapshot)
        self.location = str(folder)
        self.manifest: dict[str, Any] = self.stored.manifest.to_json()

    def pairs(self) -> pl.DataFrame:
        """Return the input, one row a pair."""
        return self.stored.pairs(*PAIR_COLUMNS, *LATER_PAIR_COLUMNS)

    def results(self) -> pl.DataFrame:
        """Return what `sweeper export` writes: one row a pair, in input order.

        Until a raised budget is finished, witnesses and costs are those of the curve's budget.
        """
        shown = self._completion.shown
        rows = self._read_rows(shown, *PAIR_COLUMNS, *LATER_PAIR_COLUMNS, *FRAME_COLUMNS)
        for more in outcomes.read_details(self._snapshot, shown.extent.levels):
            rows = rows.join(more, on="order", how="left", maintain_order="left")
        now = pl.lit(self._completion.current.by_pair["status"]).gather(pl.col("order"))
        rows = add_derived_columns(rows, self.stored.manifest)
        return rows.with_columns(
            status=pl.when(now == "pending").then(now).otherwise("status"),
            verified=pl.col("k").is_not_null() & self._was_searched,
        ).select(*PAIR_COLUMNS, *_OUTCOME_COLUMNS, *LATER_PAIR_COLUMNS, *_LATEST_COLUMNS)

    def attempts(self) -> pl.DataFrame:
        """Return one row for each rung that was climbed. `row` is the first input row of its pair."""
        pairs = self.stored.pairs("row", "pair_id", "order").unique("order", keep="first")
        budgets = pl.Series(self.stored.manifest.budgets, dtype=pl.Int64)
        attempts = (
            self._snapshot.frame()
            .filter(pl.col("model_tokens").is_not_null())  # the rest only record a decision
            .with_columns(budget=pl.lit(budgets).gather(pl.col("level")))
            .drop("pair_id", "witness_k", "budgets", "level")
        )
        return pairs.join(attempts, on="order").sort("row", "attempt")

    def curve(self) -> pl.DataFrame:
        """Return k, epsilon, low and high, over the finished prefix of the seeded order."""
        return self._compute_curve(self._completion.shown)

    def status(self) -> dict[str, Any]:
        """Return what `sweeper status --json` prints."""
        current, shown = self._completion.current, self._completion.shown
        rows = self._read_rows(current, "row", "state_id")
        used = (rows if shown is current else self._read_rows(shown, "state_id")).filter("in_curve")
        counts = dict.fromkeys(outcomes.STATUSES, 0) | dict(rows["status"].value_counts().rows())
        spent = int(current.by_pair["model_tokens"].sum()) + int(rows["setup_tokens"].sum())
        makers = pl.concat(
            map(pl.DataFrame.unique, self._snapshot.frames(["engine", "search_version"]))
        )
        so_far = None
        if shown is not current:
            points = self._compute_curve(current).to_dicts()
            so_far = {"curve": points, "curve_pairs": int(current.in_curve.sum())}
        return {
            "pairs": rows.height,
            "states": rows["state_id"].n_unique(),
            **counts,
            "model_tokens": spent if self._was_searched else None,
            "withdrawn_tokens": self._snapshot.read_withdrawn(["model_tokens"])[
                "model_tokens"
            ].sum(),
            "budget": self.stored.manifest.budget,
            "budgets": list(self.stored.manifest.budgets),
            "tries": self._read_tries(),
            "goal": self._format_goal(),
            "curve": curve(used, self._list_lengths(shown)).to_dicts(),
            "untried": self._find_untried(shown, used),
            "curve_pairs": used.height,
            "curve_budgets": self.stored.manifest.budgets[: shown.extent.levels],
            "extension": so_far,
            "epsilon_1_lower_bound": used["proved_unreachable_k1"].mean(),
            **_summarise_live(self._live),
            "ended": self._read_ending(counts),
            "engines": sorted(set(makers["engine"].drop_nulls())),
            "search_versions": sorted(set(makers["search_version"].drop_nulls())),
            "failures": self._list_failures(rows.filter(status="failed").head(_FAILURES_SHOWN)),
            "damaged_parts": [part.name for part in self._snapshot.damaged],
            "stranger_parts": [part.name for part in self._snapshot.strangers],
        }

    def _read_tries(self) -> dict[str, int] | None:
        """Read which budget stands for tries. It `grows` where some pair has a long target."""
        tries: dict[str, int] | None = self.stored.manifest.identity.get("tries")
        return tries | {"grows": True} if tries and self._has_long_targets() else tries

    def _has_long_targets(self) -> bool:
        parts = self._snapshot.frames(["target_tokens"])
        return any((part["target_tokens"] >= LONG_TARGET).any() for part in parts)

    @property
    def _was_searched(self) -> bool:
        return not self.stored.manifest.is_imported

    def _format_goal(self) -> str:
        return self.stored.manifest.goal.in_words(
            several=self.stored.pairs("y_any_ids")["y_any_ids"].count() > 0
        )

    def _read_ending(self, counts: dict[str, int]) -> str | None:
        if self._live is not None:
            return None
        if not counts["pending"]:
            return "failed" if counts["failed"] else "done"
        return None if self._ending == "done" else self._ending

    def _list_failures(self, rows: pl.DataFrame) -> list[dict[str, Any]]:
        if rows.is_empty():
            return []
        keep = pl.repeat(False, len(self.stored.pair_ids), eager=True).scatter(rows["order"], True)
        last = self._snapshot.frame(["order", "traceback"], keep).unique("order", keep="last")
        joined = rows.join(last, on="order", maintain_order="left")
        return joined.select("row", "error", "traceback").to_dicts()

    def _compute_curve(self, view: RunView) -> pl.DataFrame:
        return curve(self._read_rows(view, "state_id").filter("in_curve"), self._list_lengths(view))

    def _find_untried(self, view: RunView, rows: pl.DataFrame) -> Untried:
        columns = ["order", "k", "reached", "model_tokens"]
        parts = self._snapshot.frames(columns, levels=view.extent.levels)
        lengths = self.stored.manifest.lengths if self._was_searched else ()
        skips = self.stored.manifest.skips_lengths
        return find_untried(
            rows, (part.filter(pl.col("model_tokens") > 0) for part in parts), lengths, skips
        )

    def _list_lengths(self, view: RunView) -> list[int]:
        return sorted({*self.stored.manifest.lengths, *view.by_pair["k"].drop_nulls().unique()})

    def _read_rows(self, view: RunView, *names: str) -> pl.DataFrame:
        rows = self.stored.pairs(*names, "order", "setup_tokens")
        cost = pl.col("model_tokens") + pl.col("setup_tokens")
        return rows.join(view.by_pair, on="order", how="left", maintain_order="left").with_columns(
            in_curve=view.in_curve, model_tokens=pl.when(self._was_searched).then(cost)
        )


def read_attempts_under(run: RunResults, budgets: Sequence[int | None]) -> pl.DataFrame:
    """Leaves out the attempts that were made after the budget was raised beyond these."""
    attempts = run.attempts()
    return attempts if budgets[-1] is None else attempts.filter(pl.col("budget") <= budgets[-1])
