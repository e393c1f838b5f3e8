"""ε(k) with its intervals."""

from collections.abc import Sequence

import polars as pl

from sweeper.results.intervals import share_interval

_SCHEMA = {"k": pl.Int32, "epsilon": pl.Float64, "low": pl.Float64, "high": pl.Float64}


def is_missed(k: int, column: str = "k") -> pl.Expr:
    return (pl.col(column) > k).fill_null(True)


def curve(rows: pl.DataFrame, lengths: Sequence[int]) -> pl.DataFrame:
    """Compute ε at each length, with its interval.

    From rows with `state_id`, `k` and `status`. A failed pair is a hit in `low` alone.
    """
    if rows.is_empty():
        return pl.DataFrame(schema=_SCHEMA)
    settled = pl.col("status") != "failed"
    by_state = rows.group_by("state_id").agg(
        pl.len().alias("rows"),
        *(is_missed(k).sum().alias(f"most {k}") for k in lengths),
        *((is_missed(k) & settled).sum().alias(f"least {k}") for k in lengths),
    )
    by_state = by_state.sort("state_id")  # so that sums round the same way each time
    points = []
    for k in lengths:
        epsilon, _, high = share_interval(by_state[f"most {k}"], by_state["rows"])
        _, low, _ = share_interval(by_state[f"least {k}"], by_state["rows"])
        points.append((k, epsilon, low, high))
    return pl.DataFrame(points, schema=_SCHEMA, orient="row")
