"""The result tables of Bhargava et al.: reading them, and writing runs in their form."""

from pathlib import Path

import polars as pl

from sweeper.core.errors import InputError
from sweeper.data.reader import COLUMNS, parse_ids, refuse_first
from sweeper.data.tables import Table, read_table
from sweeper.store.columns import IDS

_REQUIRED = ("x0_ids", "y_ids", "best_prompt_ids", "base_correct", "prompt_correct")
_OPTIONAL = ("base_loss", "prompted_loss", "search_method")
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def read_published(path: Path) -> pl.DataFrame:
    """Read one of their tables. `k` and `prompt_ids` are null where there is no witness."""
    table = read_table(path, COLUMNS | {name: name for name in (*_REQUIRED[2:], *_OPTIONAL)})
    if missing := [name for name in _REQUIRED if name not in table.frame.columns]:
        theirs = {"x0_ids": "question_ids", "y_ids": "answer_ids"}.get(missing[0], missing[0])
        raise InputError(f"{path} is not one of the authors' tables: it has no column {theirs}.")
    ids = {name: parse_ids(table, name) for name in _REQUIRED[:3]}
    base, prompted = (_read_truth(table, name) for name in _REQUIRED[3:])
    for name, needed in (("x0_ids", True), ("y_ids", True), ("best_prompt_ids", prompted & ~base)):
        wrong = (ids[name].list.min().fill_null(-1) < 0) & needed
        refuse_first(table, wrong, lambda _, name=name: f"{name} is empty or negative")  # type: ignore[misc]
    # Their k = 0 rows can carry a prompt and a length, and so do their misses.
    prompt = pl.when(base).then(pl.lit([], dtype=IDS)).when(prompted).then(ids["best_prompt_ids"])
    base_loss = _read_number(table, "base_loss")
    return pl.select(
        x0_ids=ids["x0_ids"],
        y_ids=ids["y_ids"],
        x0=_read_text(table, "x0"),
        y=_read_text(table, "y"),
        prompt_ids=prompt,
        k=prompt.list.len().cast(pl.Int32),
        base_loss=base_loss,
        loss=pl.when(base)
        .then(base_loss)
        .when(prompted)
        .then(_read_number(table, "prompted_loss")),
        method=pl.when(base).then(pl.lit("base")).otherwise(_read_text(table, "search_method")),
    )


def _read_text(table: Table, name: str) -> pl.Series:
    absent = pl.repeat(None, table.frame.height, dtype=pl.String, eager=True)
    return table.frame.get_column(name, default=absent).cast(pl.String)


def _read_truth(table: Table, name: str) -> pl.Series:
    text = _read_text(table, name).fill_null("").str.strip_chars()
    truth = text.str.to_lowercase().replace_strict(_TRUTH, default=None, return_dtype=pl.Boolean)
    refuse_first(
        table, truth.is_null(), lambda row: f"{name} is {text[row][:40]!r}, not True or False"
    )
    return truth


def _read_number(table: Table, name: str) -> pl.Series:
    text = _read_text(table, name).str.strip_chars().replace("", None)
    number = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    wrong = number.is_null() & text.is_not_null()
    refuse_first(table, wrong, lambda row: f"{name} is {text[row][:40]!r}, not a number")
    return number.set((number < 0).fill_null(False), None)  # they write -1 for none


def convert_to_published(results: pl.DataFrame) -> pl.DataFrame:
    """Return the finished rows of an export, in the authors' columns."""
    k = pl.col("k")
    method = pl.when(k == 0).then(pl.lit("None_")).otherwise("method")
    return results.filter("in_curve", pl.col("status") != "failed").select(
        question="x0",
        question_ids="x0_ids",
        answer="y",
        answer_ids="y_ids",
        base_loss="base_loss",
        search_method=method,
        best_prompt="prompt",
        best_prompt_ids=pl.col("prompt_ids").fill_null([]),
        prompt_length=k,
        prompted_loss="loss",
        base_correct=(k == 0).fill_null(False),
        prompt_correct=k.is_not_null(),
        question_length=pl.col("x0_ids").list.len(),
    )
