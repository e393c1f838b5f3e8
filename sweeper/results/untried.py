"""Lengths at which a budget ran out before any prompt was tried."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

Untried = Sequence[Mapping[str, Any]]
"""For each such `k`: how many missed `pairs` had no try of it, and whether any pair was `searched`."""


def untried(rows: "pl.DataFrame", attempts: "pl.DataFrame", lengths: Sequence[int]) -> Untried:
    found = []
    for k in lengths:
        tried = rows["order"].is_in(attempts.filter(k=k)["order"].implode())
        missed = (rows["k"] > k).fill_null(True) & (rows["status"] != "failed")
        if count := int((missed & ~tried).sum()):
            found.append({"k": k, "pairs": count, "searched": tried.any()})
    return found


def never_tried(lengths: Untried) -> set[int]:
    return {one["k"] for one in lengths if not one["searched"]}


def untried_in_words(lengths: Untried) -> str:
    most, named = max(one["pairs"] for one in lengths), ", ".join(str(one["k"]) for one in lengths)
    return (
        f"At k = {named}, the budget ran out before any prompt of that length was tried for "
        f"{'up to ' * (len(lengths) > 1)}{most:,} of the missed pairs. They count as not reached."
    )
