"""Lengths at which a budget ran out before any prompt was tried."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

Untried = Sequence[Mapping[str, Any]]
"""For each such `k`: how many missed `pairs` had no try of it, and whether any pair was `searched`."""


def untried(
    rows: pl.DataFrame, attempts: Iterable[pl.DataFrame], lengths: Sequence[int], skips: bool
) -> Untried:
    """A ladder that `skips` lengths on purpose takes a miss for one at every shorter length too."""
    orders = rows["order"].to_numpy()
    was_tried = np.zeros((len(lengths), orders.max(initial=0) + 1), dtype=np.bool_)
    for part in attempts:
        part = part.filter(part["order"] < was_tried.shape[1])
        for own, k in zip(was_tried, lengths, strict=True):
            covers = (part["k"] == k) | ((part["k"] > k) & ~part["reached"] & skips)
            own[part["order"].filter(covers).to_numpy()] = True
    found = []
    for own, k in zip(was_tried, lengths, strict=True):
        tried = own[orders]
        missed = (rows["k"] > k).fill_null(True) & (rows["status"] != "failed")
        if count := int((missed.to_numpy() & ~tried).sum()):
            found.append({"k": k, "pairs": count, "searched": bool(tried.any())})
    return found


def never_tried(lengths: Untried) -> set[int]:
    return {one["k"] for one in lengths if not one["searched"]}
