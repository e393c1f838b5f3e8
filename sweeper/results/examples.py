"""Prompts as they are printed, and a few witnesses to show what a run has found."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from sweeper.core.text import visible
from sweeper.results.run import Run

_SHOWN = 5
_CHARACTERS = 32
UNTYPEABLE = "ids only"


def format_prompt(row: Mapping[str, Any]) -> str:
    """A row's prompt as text, and also as ids unless typing that text is known to give them."""
    if not row["prompt_ids"]:
        return ""
    if not row["prompt"]:
        return str(row["prompt_ids"])
    if row["typeable"]:
        return visible(row["prompt"])
    mark = "ids" if row["typeable"] is None else UNTYPEABLE
    return f"{visible(row['prompt'])} ({mark}: {row['prompt_ids']})"


def explain_marks(table: Sequence[Sequence[str]]) -> list[str]:
    """A sentence on the mark of an untypeable prompt, if the table has one."""
    if not any(f"({UNTYPEABLE}" in cell for row in table for cell in row):
        return []
    return [f"'{UNTYPEABLE}' marks a prompt whose text, if typed, gives other tokens. Use its ids."]


def example_table(run: Run, witnesses: pl.DataFrame) -> list[list[str]]:
    """A header, and the first witness of each of the shortest lengths. Empty if there is none."""
    found = witnesses.filter(pl.col("k").is_first_distinct()).sort("k").head(_SHOWN)
    found = run.stored.pairs("row", "x0").join(found, on="row").sort("k")
    rows = [
        [
            str(row["k"]),
            format_prompt(row),
            visible(_end(row["x0"] or ""), spaces=False),
            visible(row["said"] or row["y"] or ""),
        ]
        for row in found.iter_rows(named=True)
    ]
    return [["k", "prompt", "state", "the model then says"], *rows] if rows else []


def _end(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"…{text[1 - _CHARACTERS :]}"
