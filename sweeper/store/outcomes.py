"""From attempts to one outcome a pair."""

import polars as pl

from sweeper.store.snapshot import Snapshot

STATUSES = ("reached", "not_reached", "pending", "failed")


def outcomes(snapshot: Snapshot, levels: int | None = None) -> pl.DataFrame:
    """By `order`: status, k, model_tokens, error and proof, after the first so many budgets."""
    budget, searches = snapshot.run.manifest["budgets"][:levels][-1], len(snapshot.run.pair_ids)
    columns = ["order", "k", "witness_k", "model_tokens", "exhausted", "needs_budget", "error"]
    tried = (
        snapshot.frame(columns, levels=levels)
        .with_columns(
            none_at_0=pl.col("exhausted") & (pl.col("k") == 0),
            none_at_1=pl.col("exhausted") & (pl.col("k") == 1),
        )
        .group_by("order")
        .agg(
            pl.col("witness_k").min().alias("k"),
            pl.col("model_tokens").sum(),
            pl.col("needs_budget", "error").last(),
            pl.col("none_at_0", "none_at_1").any(),
        )
    )
    needs = pl.col("needs_budget")
    has_more = needs.is_not_null() if budget is None else needs <= budget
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
            pl.col("model_tokens").fill_null(0),
            status=status,
            proved_unreachable_k1=proved.fill_null(False),
        )
    )


def details(snapshot: Snapshot, levels: int) -> list[pl.DataFrame]:
    """By `order`: the unprompted pass, the shortest witness, and for a miss its best try."""
    shown = ["method", "prompt_ids", "prompt", "loss", "margin", "typeable"]
    shown += ["probability", "said_ids", "said"]
    columns = ["order", "k", "witness_k", "rank", "error", "matched", *shown]
    attempts = snapshot.frame(columns, levels=levels)
    base = attempts.filter((pl.col("k") == 0) & pl.col("error").is_null())
    witnesses = (
        attempts.filter(pl.col("witness_k").is_not_null())
        .sort("witness_k", maintain_order=True)
        .unique("order", keep="first")
    )
    nearest = (
        attempts.filter(
            pl.col("margin").is_finite(), ~pl.col("order").is_in(witnesses["order"].implode())
        )
        .sort("margin", descending=True, maintain_order=True)
        .unique("order", keep="first")
    )
    return [
        base.select("order", base_loss="loss", base_rank="rank"),
        witnesses.select("order", *shown),
        nearest.select("order", pl.col("prompt_ids", "margin", "matched").name.prefix("nearest_")),
    ]
