"""Lengths at which a budget ran out before any prompt was tried."""

from collections.abc import Mapping, Sequence
from typing import Any


def untried_in_words(points: Sequence[Mapping[str, Any]]) -> str | None:
    """`points` are those of a curve."""
    if not (short := [point for point in points if point["untried"]]):
        return None
    most, lengths = max(p["untried"] for p in short), ", ".join(str(p["k"]) for p in short)
    return (
        f"At k = {lengths}, the budget ran out before any prompt of that length was tried for "
        f"{'up to ' * (len(short) > 1)}{most:,} of the missed pairs. They count as not reached."
    )
