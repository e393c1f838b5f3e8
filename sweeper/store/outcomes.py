"""From attempts to one outcome a pair, and to the rows that make an unbiased curve."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from sweeper.store.attempt_log import Snapshot
from sweeper.store.manifest import Extent, Manifest

STATUSES = ("reached", "not_reached", "pending", "failed")
_LATEST = ("needs_budget", "error", "awaits_explanation")
_NEAREST = ("prompt_ids", "margin", "matched")


def read_outcomes(snapshot: Snapshot, levels: int | None = None) -> pl.DataFrame:
    """Read by `order` the status, k, model_tokens, error and proof, under the first `levels` budgets."""
    budget, searches = snapshot.run.manifest.budgets[:levels][-1], len(snapshot.run.pair_ids)
    columns = ["order", "k", "witness_k", "model_tokens", "exhausted", *_LATEST]
    none_at = {f"none_at_{k}": pl.col("exhausted") & (pl.col("k") == k) for k in (0, 1)}
    tried = _aggregate_by_pair(
        pl.concat(
            _aggregate_by_pair(part.with_columns(**none_at, k="witness_k"))
            for part in snapshot.frames(columns, levels=levels)
        )
    )
    needs = pl.col("needs_budget")
    has_more = needs.is_not_null() if budget is None else needs <= budget
    has_more |= pl.col("awaits_explanation")
    status = (
        pl.when(pl.col("error").is_not_null())
        .then(pl.lit("failed"))
        .when(pl.col("model_tokens").is_null() | has_more)
        .then(pl.lit("pending"))
        .when(pl.col("k").is_not_null())
        .then(pl.lit("reached"))
        .otherwise(pl.lit("not_reached"))
    )
    proved = pl.col("none_at_0") & pl.col("none_at_1") & (pl.col("k").fill_null(2) > 1)
    return (
        pl.select(order=pl.int_range(searches, dtype=pl.UInt32))
        .join(tried, on="order", how="left", maintain_order="left")
        .select(
            "order",
            "k",
            "error",
            pl.col("model_tokens").fill_null(0) + share_bank(snapshot.run.manifest, levels),
            status=status,
            proved_unreachable_k1=proved.fill_null(False),
        )
    )


def share_bank(manifest: Manifest, levels: int | None) -> pl.Expr:
    """Give each `order` its part of the model tokens that the token bank took."""
    if (bank := manifest.bank) is None or bank.level >= len(manifest.budgets[:levels]):
        return pl.lit(0)
    each, rest = divmod(bank.model_tokens, bank.pairs)
    return (pl.col("order") < bank.pairs) * pl.lit(each, pl.Int64) + (pl.col("order") < rest)


def _aggregate_by_pair(rows: pl.DataFrame) -> pl.DataFrame:
    """Reduce attempts to one row a pair. It can be applied to its own results too."""
    return rows.group_by("order").agg(
        pl.col("k").min(),
        pl.col("model_tokens").sum(),
        pl.col(_LATEST).last(),
        pl.col("none_at_0", "none_at_1").any(),
    )


def read_witnesses(snapshot: Snapshot, levels: int, columns: Sequence[str]) -> pl.DataFrame:
    """Read each pair's shortest witness, by `order`."""
    parts = snapshot.frames(["order", "witness_k", *columns], levels=levels)
    best = _keep_best((part.drop_nulls("witness_k") for part in parts), pl.col("witness_k"))
    return best.select("order", *columns)


def read_details(snapshot: Snapshot, levels: int) -> list[pl.DataFrame]:
    """Read by `order` the unprompted pass, the shortest witness, and for a miss its best try."""
    shown = ["method", "prompt_ids", "prompt", "loss", "margin", "typeable"]
    written = ["said_ids", "said", "reasoning_ids", "reasoning"]
    witnesses = read_witnesses(snapshot, levels, [*shown, "probability", *written])
    of_base = ["order", "k", "error", "loss", "rank", "reasoning", "said"]
    base = pl.concat(
        part.filter(pl.col("k") == 0, pl.col("error").is_null())
        for part in snapshot.frames(of_base, levels=levels)
    )
    missed = pl.repeat(True, len(snapshot.run.pair_ids), eager=True).scatter(
        witnesses["order"], False
    )
    tries = snapshot.frames(["order", *_NEAREST], missed, levels)
    nearest = _keep_best(
        (part.filter(pl.col("margin").is_finite()) for part in tries), -pl.col("margin")
    )
    # An explanation's k is that of its witness, which a larger budget may since have shortened.
    explained = ["order", "k", "prompt_surprisal", "margin_drops"]
    parts = snapshot.frames(explained, levels=levels)
    explanations = _keep_best((part.drop_nulls("margin_drops") for part in parts), pl.col("k"))
    return [
        explanations.select(explained).rename({"k": "explained_k"}),
        base.select("order", pl.col("loss", "rank", "reasoning", "said").name.prefix("base_")),
        witnesses,
        nearest.select("order", pl.col(_NEAREST).name.prefix("nearest_")),
    ]


def _keep_best(parts: Iterable[pl.DataFrame], cost: pl.Expr) -> pl.DataFrame:
    """Keep each pair's row of least cost; of equal ones, the first."""

    def least(rows: pl.DataFrame) -> pl.DataFrame:
        first = pl.col("order").is_first_distinct()
        places = rows.select("order", cost=cost).with_row_index().sort("cost", maintain_order=True)
        return rows[places.filter(first)["index"]]

    return least(pl.concat(map(least, parts)))


@dataclass(frozen=True)
class RunView:
    """Each pair's outcome within one extent of a run."""

    extent: Extent
    by_pair: pl.DataFrame
    in_curve: pl.Series
    """For each row: whether it lies in the finished prefix of the extent's seeded order."""
    is_finished: bool


class Completion:
    """Tells how far a run has come, now and as its curve shows it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._manifest = snapshot, snapshot.run.manifest

    @cached_property
    def current(self) -> RunView:
        return self._make_view(Extent(len(self._manifest.budgets), self._manifest.growth))

    @cached_property
    def shown(self) -> RunView:
        """That of the curve: while a run is being extended, the run as it was."""
        if self.current.is_finished or self._manifest.extends is None:
            return self.current
        earlier = self._make_view(self._manifest.extends)
        larger = earlier.in_curve.sum() > self.current.in_curve.sum()
        return earlier if earlier.is_finished or larger else self.current

    def _make_view(self, extent: Extent) -> RunView:
        by_pair = read_outcomes(self._snapshot, extent.levels)
        rows = self._snapshot.run.pairs("order", "place", "growth")
        within = rows["growth"] <= extent.growth
        pending = rows["place"].filter(
            within & (by_pair["status"] == "pending").gather(rows["order"])
        )
        # Past the first pending pair, easy ones are too common among those that are finished.
        in_curve = within if pending.is_empty() else within & (rows["place"] < pending.min())
        return RunView(extent, by_pair, in_curve, pending.is_empty())
