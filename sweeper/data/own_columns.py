"""Keeps the columns of a pairs file that are the user's own, so that the export can give them back."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import polars as pl

from sweeper.store.columns import EXPORT_COLUMNS

BOOKKEEPING = ("row", "pair_id", "state_id", "source")
"""What `sweeper pairs` and the export write beside the pairs themselves."""


def is_ours(headings: Collection[str]) -> bool:
    """Whether we wrote a table. It takes all our marks, since a user may have a `source` too."""
    return all(name in headings for name in BOOKKEEPING)


def list_own(headings: Sequence[str]) -> list[str]:
    """Of the headings that are not read, leave out those of an earlier run's results."""
    return [name for name in headings if name not in EXPORT_COLUMNS or not is_ours(headings)]


def parse_cells(cells: pl.Series, names: Sequence[str]) -> pl.DataFrame:
    """Turn rows in JSON into these columns. One that holds values of several types becomes text."""
    rows = [json.loads(row or "{}") for row in cells]
    return pl.DataFrame([_make_column(name, [row.get(name) for row in rows]) for name in names])


def _make_column(name: str, values: list[Any]) -> pl.Series:
    kinds = {type(value) for value in values} - {type(None)}
    try:
        if kinds == {int, float}:
            return pl.Series(name, values, pl.Float64)
        column = pl.Series(name, values, strict=True)
        # Polars drops the keys that the first objects lack.
        if len(kinds) == 1 and is_storable(column) and column.to_list() == values:
            return column
    except (TypeError, OverflowError, pl.exceptions.PolarsError):
        pass
    texts = (v if isinstance(v, str | None) else json.dumps(v, ensure_ascii=False) for v in values)
    # JSON allows half of a UTF-16 pair, which no table can hold.
    return pl.Series(
        name, [t and t.encode(errors="backslashreplace").decode() for t in texts], pl.String
    )


def is_storable(column: pl.Series) -> bool:
    """Whether each format of the export can hold it."""
    return not any(
        kind in repr(column.dtype) for kind in ("Binary", "Object", "Struct({})", "Int128")
    )
