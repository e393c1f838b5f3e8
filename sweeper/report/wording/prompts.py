"""How a prompt is shown, and what is said of a run's witnesses."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from sweeper.core.text import Exact, make_visible
from sweeper.results.run import RunResults

_SHOWN = 5
_CHARACTERS = 32
UNTYPEABLE = "ids only"


def format_prompt(row: Mapping[str, Any]) -> str:
    """Give a row's prompt as text, and also as ids unless typing that text is known to give them."""
    if not row["prompt_ids"]:
        return ""
    if not row["prompt"]:
        return str(row["prompt_ids"])
    if row["typeable"]:
        return make_visible(row["prompt"])
    mark = "ids" if row["typeable"] is None else UNTYPEABLE
    return f"{make_visible(row['prompt'])} ({mark}: {row['prompt_ids']})"


def offer_prompt(row: Mapping[str, Any]) -> str:
    """The same for a page, where copying it gives the text, or the ids if the text will not do."""
    if not row["prompt_ids"]:
        return ""
    is_text = row["prompt"] and row["typeable"]
    return Exact(format_prompt(row), row["prompt"] if is_text else str(row["prompt_ids"]))


def explain_marks(table: Sequence[Sequence[str]]) -> list[str]:
    """Return a sentence on the mark of an untypeable prompt, if the table has one."""
    if not any(f"({UNTYPEABLE}" in cell for row in table for cell in row):
        return []
    return [f"'{UNTYPEABLE}' marks a prompt whose text, if typed, gives other tokens. Use its ids."]


def tabulate_examples(run: RunResults, witnesses: pl.DataFrame) -> list[list[str]]:
    """Return a header, and the first witness of each of the shortest lengths.

    Empty if there is none.
    """
    examples = witnesses.filter(pl.col("k").is_first_distinct()).sort("k").head(_SHOWN)
    examples = (
        run.stored.pairs("row", "x0", rows=pl.col("row").is_in(examples["row"].implode()))
        .join(examples, on="row")
        .sort("k")
    )
    rows = [
        [
            str(row["k"]),
            format_prompt(row),
            make_visible(_keep_end(row["x0"] or ""), spaces=False),
            make_visible(row["said"] or row["y"] or ""),
        ]
        for row in examples.iter_rows(named=True)
    ]
    return [["k", "prompt", "state", "the model then says"], *rows] if rows else []


def _keep_end(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"…{text[1 - _CHARACTERS :]}"


def format_leakage(rows: pl.DataFrame) -> list[str]:
    prompted = rows.filter(pl.col("k") > 0)
    if prompted.is_empty():
        return []
    spell, hold = prompted.select(pl.mean("spells_target", "contains_target")).row(0)
    if spell is None:
        return [f"{hold:.1%} of the witnesses with k ≥ 1 contain a token of the target."]
    return [
        f"{spell:.1%} of the witnesses with k ≥ 1 spell the target or its stem, and {hold:.1%} "
        "contain the target's own token."
    ]
