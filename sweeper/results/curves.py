"""ε(k) with its intervals, and the lengths at which a budget ran out before any try."""

from collections.abc import Iterable, Sequence
from typing import TypedDict, cast

import numpy as np
import polars as pl

from sweeper.core.errors import InputError
from sweeper.results.intervals import share_interval

_SCHEMA = {"k": pl.Int32, "epsilon": pl.Float64, "low": pl.Float64, "high": pl.Float64}


class CurvePoint(TypedDict):
    """ε at one length, with its 95% interval."""

    k: int
    epsilon: float
    low: float
    high: float


class UntriedLength(TypedDict):
    """A length of which some missed pairs had no try."""

    k: int
    pairs: int
    searched: bool
    """Whether any pair had one."""


def is_missed(k: int, column: str = "k") -> pl.Expr:
    return (pl.col(column) > k).fill_null(True)


def curve(rows: pl.DataFrame, lengths: Sequence[int]) -> pl.DataFrame:
    """Compute ε at each length, with its interval.

    From rows with `state_id`, `k` and `status`. A failed pair is a hit in `low` alone.
    """
    if rows.is_empty():
        return pl.DataFrame(schema=_SCHEMA)
    # In the order of their ids, so that sums round the same way each time.
    states = rows["state_id"].rank("dense").to_numpy() - 1
    sizes, is_failed, points = np.bincount(states), (rows["status"] == "failed").to_numpy(), []
    for k in lengths:  # one at a time, to spare memory
        missed = rows.select(is_missed(k)).to_series().to_numpy()
        epsilon, low, high = share_interval(np.bincount(states, missed), sizes)
        if is_failed.any():
            _, low, _ = share_interval(np.bincount(states, missed & ~is_failed), sizes)
        points.append((k, epsilon, low, high))
    return pl.DataFrame(points, schema=_SCHEMA, orient="row")


def split_curve(rows: pl.DataFrame, values: pl.Series, lengths: Sequence[int]) -> pl.DataFrame:
    """Compute a curve for each of the rows' values, in their sorted order. Null is a value too."""
    if values.dtype.is_nested():
        raise InputError(
            f"The column '{values.name}' holds lists or objects, and cannot split a curve."
        )
    name = f"own_{values.name}" if values.name in (*_SCHEMA, "pairs") else values.name
    grouped = (
        rows["state_id", "k", "status"].with_columns(value=values).sort("value", nulls_last=True)
    )
    curves = [
        curve(group, lengths).select(
            pl.lit(group["value"][0], values.dtype).alias("value"), pl.all(), pairs=group.height
        )
        for group in grouped.partition_by("value")
    ]
    empty = pl.DataFrame(schema={"value": values.dtype, **_SCHEMA, "pairs": pl.Int32})
    return pl.concat([empty, *curves]).rename({"value": name})


def list_points(points: pl.DataFrame) -> list[CurvePoint]:
    return cast(list[CurvePoint], points.to_dicts())


def find_untried(
    rows: pl.DataFrame, attempts: Iterable[pl.DataFrame], lengths: Sequence[int], skips: bool
) -> list[UntriedLength]:
    """Find the lengths at which missed pairs had no try.

    A ladder that `skips` lengths on purpose takes a miss for one at every shorter length too.
    """
    orders = rows["order"].to_numpy()
    was_tried = np.zeros((len(lengths), orders.max(initial=0) + 1), dtype=np.bool_)
    for part in attempts:
        part = part.filter(part["order"] < was_tried.shape[1])
        for tried_at_k, k in zip(was_tried, lengths, strict=True):
            covers = (part["k"] == k) | ((part["k"] > k) & ~part["reached"] & skips)
            tried_at_k[part["order"].filter(covers).to_numpy()] = True
    untried: list[UntriedLength] = []
    for tried_at_k, k in zip(was_tried, lengths, strict=True):
        tried = tried_at_k[orders]
        missed = (rows["k"] > k).fill_null(True) & (rows["status"] != "failed")
        if count := int((missed.to_numpy() & ~tried).sum()):
            untried.append({"k": k, "pairs": count, "searched": bool(tried.any())})
    return untried


def list_never_tried(lengths: Sequence[UntriedLength]) -> set[int]:
    return {length["k"] for length in lengths if not length["searched"]}
