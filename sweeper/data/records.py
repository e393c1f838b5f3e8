"""Turns pairs that are Python objects into the records that a JSON file would hold."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals as nw

from sweeper.core.errors import InputError

IN_MEMORY_NAME = "<pairs>"
"""Stands for the file, in the job and in messages."""


def to_records(pairs: Any) -> list[Any]:
    """Convert a data frame, a dict of columns or an iterable of pairs to one dict for each pair."""
    try:
        pairs = nw.from_native(pairs, pass_through=True)
    except nw.exceptions.DuplicateError:
        raise InputError("Two columns of the pairs have the same name. Keep one.") from None
    if isinstance(pairs, nw.LazyFrame):
        pairs = pairs.collect()
    if isinstance(pairs, nw.DataFrame):
        pairs = _transpose({column.name: _list_values(column) for column in pairs.iter_columns()})
    elif isinstance(pairs, Mapping):
        pairs = _transpose(to_builtin(pairs))
    elif isinstance(pairs, tuple) and len(pairs) == 2 and isinstance(pairs[0], str):
        raise InputError("Put a single pair in a list, and give texts as a list too.")
    elif not isinstance(pairs, Iterable):
        raise InputError(f"The pairs should be a list or a table, not {type(pairs).__name__}.")
    return [_to_record(to_builtin(pair), row) for row, pair in enumerate(pairs, 1)]


def to_builtin(value: Any) -> Any:
    """Convert tuples, arrays and tensors to lists and numbers, and NaN to None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(to_builtin, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def to_columns(x0: Any, y: Any) -> dict[str, Any]:
    """Put a state and a target under the column names that their types call for."""
    if not (isinstance(x0, str) or is_ids(x0)):
        raise InputError(f"The state x0 should be text or a list of token ids; got {x0!r:.60}.")
    state = {"x0" if isinstance(x0, str) else "x0_ids": x0}
    if isinstance(y, str) or is_ids(y):
        return state | {"y" if isinstance(y, str) else "y_ids": y}
    if isinstance(y, list) and all(isinstance(item, str) for item in y):
        return state | {"y_any": y}
    if isinstance(y, list) and all(map(is_ids, y)):
        return state | {"y_any_ids": y}
    raise InputError(
        f"The target y should be text, a list of token ids, or a list of either; got {y!r:.60}."
    )


def _list_values(column: nw.Series[Any]) -> list[Any]:
    """List a column's values. pandas marks a missing one as NaN, NA or NaT; here it is None."""
    cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return [None if is_missing else value for value, is_missing in cells]


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(
        type(item) is int and abs(item) < 2**31 for item in value
    )


def _transpose(columns: dict[str, Any]) -> list[dict[str, Any]]:
    sizes = {len(column) if isinstance(column, list) else None for column in columns.values()}
    if len(sizes) > 1 or None in sizes:
        raise InputError(
            "A dict of pairs should map columns to lists of one length. Put a single pair in a "
            "list, and of a DatasetDict choose a split."
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _to_record(pair: Any, row: int) -> Any:
    if isinstance(pair, dict):
        return pair
    if isinstance(pair, str):
        return {"y": pair}
    try:
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"It should be (x0, y) or a dict; got {pair!r:.60}.")
        return to_columns(*pair)
    except InputError as error:
        raise InputError(f"Pair {row}: {error}") from None
