"""ε(k) and its intervals. Rows that share a state are not independent, so states are the sample."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import polars as pl
from scipy.special import ndtri, stdtrit

_Z = float(ndtri(0.975))
_READABLE = 20  # rows
_SCHEMA = {"k": pl.Int32, "epsilon": pl.Float64, "low": pl.Float64, "high": pl.Float64}


def missed(k: int, column: str = "k") -> pl.Expr:
    return (pl.col(column) > k).fill_null(True)


def curve(rows: pl.DataFrame, lengths: Sequence[int]) -> pl.DataFrame:
    """From rows with `state_id`, `k` and `status`. A failed pair is a hit in `low` alone."""
    if rows.is_empty():
        return pl.DataFrame(schema=_SCHEMA)
    settled = pl.col("status") != "failed"
    by_state = rows.group_by("state_id").agg(
        pl.len().alias("rows"),
        *(missed(k).sum().alias(f"most {k}") for k in lengths),
        *((missed(k) & settled).sum().alias(f"least {k}") for k in lengths),
    )
    by_state = by_state.sort("state_id")  # so that sums round the same way each time
    points = []
    for k in lengths:
        epsilon, _, high = share_interval(by_state[f"most {k}"], by_state["rows"])
        _, low, _ = share_interval(by_state[f"least {k}"], by_state["rows"])
        points.append((k, epsilon, low, high))
    return pl.DataFrame(points, schema=_SCHEMA, orient="row")


def share_interval(counts: pl.Series, rows: pl.Series) -> tuple[float, float, float]:
    """A share with Wilson's 95% interval, at the sample size that the clustering leaves."""
    total, states = float(rows.sum()), len(rows)
    share, variance = _ratio(counts, rows)
    if states == total:
        size = total
    elif states == 1 or share in (0, 1):
        size = states  # nothing shows how alike a state's rows are, so assume the worst
    else:
        size = min(total, share * (1 - share) / variance) if variance else total
        size *= (_Z / float(stdtrit(states - 1, 0.975))) ** 2
    pull = _Z**2 / size
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    # However few exceptions were seen, whole states of them may have gone unsampled.
    unseen = _Z**2 / (states + _Z**2)
    low, high = min(centre - half, 1 - unseen), max(centre + half, unseen)
    return share, 0.0 if share == 0 else low, 1.0 if share == 1 else high


def mean_interval(sums: pl.Series, rows: pl.Series) -> tuple[float, float, float]:
    """The mean of values from -1 to 1, with a 95% t interval clustered in the same way."""
    mean, variance = _ratio(sums, rows)
    if len(rows) == 1:
        return mean, -1.0, 1.0
    half = float(stdtrit(len(rows) - 1, 0.975)) * math.sqrt(variance)
    # Where all states agree, any rate of exceptions that could have gone unseen is still possible.
    half = half if half > 1e-12 else 1 - 0.05 ** (1 / len(rows))
    return mean, max(-1.0, mean - half), min(1.0, mean + half)


def _ratio(sums: pl.Series, rows: pl.Series) -> tuple[float, float]:
    total, states = float(rows.sum()), len(rows)
    mean = float(sums.sum()) / total
    squares = float(((sums - mean * rows) ** 2).sum())
    return mean, squares / total**2 * states / max(1, states - 1)


def telling(points: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of a curve that is too long to read, its ends and the points at which it falls."""
    if len(points) <= _READABLE:
        return list(points)
    falls = [now for last, now in pairwise(points[:-1]) if now["epsilon"] != last["epsilon"]]
    return [points[0], *falls, points[-1]]
