"""From attempts to one outcome a pair."""

import polars as pl

from sweeper.store.parts import Snapshot

STATUSES = ("reached", "not_reached", "pending", "failed")

_ORDER = pl.col("order")


def outcomes(snapshot: Snapshot, searches: int, budget: int | None) -> pl.DataFrame:
    """Row i is the i-th pair in the seeded order: status, k, model_tokens, error and proof."""
    columns = ["order", "k", "witness_k", "model_tokens", "exhausted", "needs_budget", "error"]
    tried = (
        snapshot.frame(columns)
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


def finished_prefix(by_pair: pl.DataFrame) -> int:
    """How many pairs lead the seeded order with none pending. Past them, easy ones are too common."""
    first = by_pair.select(_ORDER.filter(pl.col("status") == "pending").min()).item()
    return by_pair.height if first is None else int(first)


def details(snapshot: Snapshot) -> tuple[pl.DataFrame, pl.DataFrame]:
    """By `order`: the unprompted pass, and the shortest witness."""
    shown = ["method", "prompt_ids", "prompt", "loss", "margin", "typeable"]
    attempts = snapshot.frame(["order", "k", "witness_k", "rank", "error", *shown])
    base = attempts.filter((pl.col("k") == 0) & pl.col("error").is_null())
    witnesses = (
        attempts.filter(pl.col("witness_k").is_not_null())
        .sort("witness_k", maintain_order=True)
        .unique("order", keep="first")
    )
    return base.select("order", base_loss="loss", base_rank="rank"), witnesses.select(
        "order", *shown
    )
