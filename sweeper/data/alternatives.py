"""Reads pairs that have several targets, and the weights of those targets."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.data.tables import Table, parse_list
from sweeper.store.columns import PAIR_COLUMNS, make_nulls

if TYPE_CHECKING:
    from sweeper.model.vocabulary import Vocabulary

ANY_COLUMNS = ("y_any", "y_any_ids", "y_weights")
ANY_SCHEMA = {name: PAIR_COLUMNS[name] for name in ANY_COLUMNS}


def parse_alternatives(table: Table, vocabulary: "Vocabulary") -> Table:
    """Parse the `ANY_COLUMNS` into lists, and make each row's first target its y or y_ids."""
    frame = table.frame
    if not any(name in frame and frame[name].count() for name in ANY_COLUMNS):
        return replace(table, frame=frame.with_columns(make_nulls(*ANY_COLUMNS)))
    rows = []
    for number, row in enumerate(frame.iter_rows(named=True)):
        try:
            targets = alternatives(
                {name: parse_list(row.get(name)) for name in ANY_COLUMNS}, vocabulary
            )
        except InputError as error:
            raise table.error(number, str(error).rstrip(".")) from None
        text, ids = row.get("y"), row.get("y_ids")
        if parse_list(row.get("y_any_ids")):
            ids = targets["y_any_ids"][0]
        elif targets["y_any"]:
            if text and text not in targets["y_any"]:
                raise table.error(number, "y is not among y_any; give one of the two")
            text, ids = targets["y_any"][0], None
        rows.append({**targets, "y": text, "y_ids": None if ids is None else str(ids)})
    schema = {**ANY_SCHEMA, "y": pl.String, "y_ids": pl.String}
    return replace(table, frame=frame.with_columns(pl.DataFrame(rows, schema)))


def alternatives(given: Mapping[str, Any], vocabulary: "Vocabulary") -> dict[str, Any]:
    """Check one row's `ANY_COLUMNS`, and return them as lists."""
    texts, ids, weights = (given.get(name) or None for name in ANY_COLUMNS)
    if ids is not None:
        if not isinstance(ids, list | tuple):
            raise InputError("y_any_ids should be lists of token ids, such as [[12], [34, 56]].")
        ids = [target if isinstance(target, list | tuple) else [target] for target in ids]
        if not all(isinstance(token, Integral) for target in ids for token in target):
            raise InputError("y_any_ids should be lists of token ids, such as [[12], [34, 56]].")
    if texts is not None and not _is_list_of(texts, str):
        raise InputError('y_any should be a list of texts in quotes, such as [" Yes", " yes"].')
    encode = vocabulary.encode_continuations
    ids = [
        list(vocabulary.checked(target, "One of the targets", encode))
        for target in ids or texts or ()
    ]
    if weights is not None and not ids:
        raise InputError(
            "y_weights need a list of targets: texts, or lists of ids such as [[3], [4]]."
        )
    if weights is not None:
        if not _is_list_of(weights, Real) or len(weights) != len(ids):
            raise InputError(
                f"y_weights should be a list of {len(ids)} numbers, one for each target."
            )
        if min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise InputError("y_weights should be 0 or more, and not all 0.")
        weights = list(map(float, weights))
    return {"y_any": texts and list(texts), "y_any_ids": ids or None, "y_weights": weights}


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)
