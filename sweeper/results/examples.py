"""A few witnesses, to show what a run has found."""

import polars as pl

from sweeper.core.text import visible

_SHOWN = 5
_CHARACTERS = 32


def example_table(results: pl.DataFrame) -> list[list[str]]:
    """A header, and the first witness of each of the shortest lengths. Empty if there is none."""
    found = results.filter(pl.col("k") > 0).unique("k", keep="first").sort("k").head(_SHOWN)
    rows = [
        [
            str(row["k"]),
            visible(row["prompt"]) if row["prompt"] else str(row["prompt_ids"]),
            visible(_end(row["x0"] or ""), spaces=False),
            visible(row["said"] or row["y"] or ""),
        ]
        for row in found.iter_rows(named=True)
    ]
    return [["k", "prompt", "state", "the model then says"], *rows] if rows else []


def _end(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"…{text[1 - _CHARACTERS :]}"
