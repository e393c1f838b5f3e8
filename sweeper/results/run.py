"""Reading a run folder, finished or not."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.results.curves import curve
from sweeper.store import lease, outcomes
from sweeper.store.folder import open_folder, reason
from sweeper.store.manifest import Manifest, read_manifest, read_pairs
from sweeper.store.parts import Snapshot

PAIR_COLUMNS = ("row", "pair_id", "state_id", "x0_ids", "y_ids", "x0", "y", "source")
_OUTCOME_COLUMNS = (
    *("status", "k", "prompt_ids", "prompt", "method", "base_loss", "base_rank", "loss", "margin"),
    *("verified", "contains_target", "model_tokens", "typeable", "proved_unreachable_k1"),
    *("in_curve", "error"),
)
_FAILURES_SHOWN = 10


def open_run(location: str | os.PathLike[str]) -> "Run":
    """Open a run folder: a path, s3://... or gs://... Nothing in it is changed."""
    return Run(location)


def status_of(location: str) -> dict[str, Any]:
    """A run's status, also while its targets are still being ranked and it cannot be opened."""
    with suppress(OSError):
        folder = open_folder(location)
        live = lease.live_figures(folder)
        if live and "pairs_to_come" in live and read_manifest(folder) is None:
            return {
                **dict.fromkeys(("states", "model_tokens", "curve_pairs", *outcomes.STATUSES), 0),
                **dict.fromkeys(("pairs", "pending"), live["pairs_to_come"]),
                **dict.fromkeys(("budget", "epsilon_1_lower_bound")),
                **{name: [] for name in ("curve", "failures", "damaged_parts")},
                **_live_status(live),
            }
    return Run(location).status()


def _live_status(live: dict[str, Any] | None) -> dict[str, Any]:
    names = ("replicas_waiting", "replicas_lost", "tokens_per_second", "seconds_left")
    figures = live or {}
    return {
        "running": live is not None,
        "replicas": figures.get("replicas", 0),
        **{name: figures.get(name) for name in names},
    }


class Run:
    """A run as it stood when it was opened. Tables are Polars frames."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        try:
            self._folder = folder = open_folder(location)
            self._live = lease.live_figures(folder)
            manifest = read_manifest(folder)
            if manifest is None:
                state = "is still starting" if self._live is not None else "is not a run folder"
                raise InputError(f"{folder} {state}: it has no manifest.json.")
            if manifest["kind"] == "explore":
                raise InputError(f"{folder} holds an exploration; 'sweeper explore' shows it.")
            self._snapshot = Snapshot(folder)
        except OSError as error:
            raise InputError(f"Cannot read {location}: {reason(error)}.") from None
        self._pairs = read_pairs(folder, manifest)
        self.location = str(folder)
        self.manifest: Manifest = manifest

    def pairs(self) -> pl.DataFrame:
        """The input, one row a pair."""
        return self._columns(*PAIR_COLUMNS)

    def results(self) -> pl.DataFrame:
        """What `sweeper export` writes: one row a pair, in input order."""
        base, witnesses = outcomes.details(self._snapshot)
        has_witness = pl.col("k").is_not_null()
        shared = pl.col("prompt_ids").list.set_intersection("y_ids").list.len()
        return (
            self._rows(*PAIR_COLUMNS)
            .join(base, on="order", how="left", maintain_order="left")
            .join(witnesses, on="order", how="left", maintain_order="left")
            .with_columns(
                verified=has_witness & (self.manifest["kind"] == "sweep"),
                contains_target=pl.when(has_witness).then(shared > 0),
            )
            .select(*PAIR_COLUMNS, *_OUTCOME_COLUMNS)
        )

    def attempts(self) -> pl.DataFrame:
        """One row for each rung that was climbed. `row` is the first input row of its pair."""
        pairs = self._columns("row", "pair_id", "order").unique("order", keep="first")
        attempts = pairs.join(self._snapshot.frame(), on="order")
        return attempts.sort("row", "attempt").drop("witness_k")

    def curve(self) -> pl.DataFrame:
        """k, epsilon, low and high, over the finished prefix of the seeded order."""
        return curve(self._rows("state_id").filter("in_curve"), self._lengths)

    def status(self) -> dict[str, Any]:
        """What `sweeper status --json` prints."""
        rows = self._rows("row", "state_id")
        used = rows.filter("in_curve")
        counts = dict(rows["status"].value_counts().iter_rows())
        failures = rows.filter(pl.col("status") == "failed").select("row", "error")
        spent = int(self._by_pair["model_tokens"].sum()) + int(rows["setup_tokens"].sum())
        return {
            "pairs": rows.height,
            "states": rows["state_id"].n_unique(),
            **{status: counts.get(status, 0) for status in outcomes.STATUSES},
            "model_tokens": spent if self.manifest["kind"] == "sweep" else None,
            "budget": self.manifest["budget"],
            "curve": curve(used, self._lengths).to_dicts(),
            "curve_pairs": used.height,
            "epsilon_1_lower_bound": used["proved_unreachable_k1"].mean(),
            **_live_status(self._live),
            "failures": failures.head(_FAILURES_SHOWN).to_dicts(),
            "damaged_parts": [part.name for part in self._snapshot.damaged],
        }

    @cached_property
    def _by_pair(self) -> pl.DataFrame:
        searches = self._columns("order")["order"].n_unique()
        return outcomes.outcomes(self._snapshot, searches, self.manifest["budget"])

    @property
    def _lengths(self) -> list[int]:
        return sorted({*self.manifest["lengths"], *self._by_pair["k"].drop_nulls().unique()})

    def _columns(self, *names: str) -> pl.DataFrame:
        return pl.read_parquet(self._pairs, columns=list(names))

    def _rows(self, *names: str) -> pl.DataFrame:
        rows = self._columns(*names, "order", "setup_tokens")
        cost = pl.col("model_tokens") + pl.col("setup_tokens")
        return rows.join(self._by_pair, on="order", how="left", maintain_order="left").with_columns(
            in_curve=pl.col("order") < outcomes.finished_prefix(self._by_pair),
            model_tokens=pl.when(self.manifest["kind"] == "sweep").then(cost),
        )
