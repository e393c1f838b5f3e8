"""A few witnesses, to show what a run has found."""

import polars as pl

from sweeper.core.text import visible
from sweeper.results.run import Run, stored_of

_SHOWN = 5
_CHARACTERS = 32


def example_table(run: Run, witnesses: pl.DataFrame) -> list[list[str]]:
    """A header, and the first witness of each of the shortest lengths. Empty if there is none."""
    found = witnesses.filter(pl.col("k").is_first_distinct()).sort("k").head(_SHOWN)
    found = stored_of(run).pairs("row", "x0").join(found, on="row").sort("k")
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
