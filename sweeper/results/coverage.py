"""Lengths at which a budget ran out before any prompt was tried."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

Untried = Sequence[Mapping[str, Any]]
"""For each such `k`: how many missed `pairs` had no try of it, and whether any pair was `searched`."""


def find_untried(
    rows: pl.DataFrame, attempts: Iterable[pl.DataFrame], lengths: Sequence[int], skips: bool
) -> Untried:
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
    untried = []
    for tried_at_k, k in zip(was_tried, lengths, strict=True):
        tried = tried_at_k[orders]
        missed = (rows["k"] > k).fill_null(True) & (rows["status"] != "failed")
        if count := int((missed.to_numpy() & ~tried).sum()):
            untried.append({"k": k, "pairs": count, "searched": bool(tried.any())})
    return untried


def list_never_tried(lengths: Untried) -> set[int]:
    return {length["k"] for length in lengths if not length["searched"]}
