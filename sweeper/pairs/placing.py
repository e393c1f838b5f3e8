"""Puts each row in its template, so that the model gets the ids of the text as a whole."""

import json
import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.core.rules import Frame
from sweeper.core.spelling import BROKEN
from sweeper.model.template import Template
from sweeper.pairs.frame import FRAME_COLUMNS
from sweeper.store.columns import IDS

log = logging.getLogger(__name__)

Refusal = Callable[[int, str], InputError]
"""Makes the error for a `row` and its problem."""

CHUNK = 20_000


def placed(rows: pl.DataFrame, template: Template, refusal: Refusal) -> pl.DataFrame:
    """Adds a frame's ids, the state as it is `typed`, and `x0_is_placed` where that gave its ids.

    For each of x0 and y, `rows` has the text or null, its `_ids` when it is encoded by itself, and
    `_is_ids` where the user gave those. It also has `row`, `is_sampled` and `messages`.
    """
    if template.chat:
        template.chat.validate()
    empty = [pl.lit(None, IDS).alias(name) for name in FRAME_COLUMNS]
    is_text = ~pl.col("x0_is_ids") & pl.col("x0").is_not_null()
    rows = _with_spaces_moved(rows, template).with_columns(
        *empty, typed=pl.when(is_text).then("x0"), x0_is_placed=is_text
    )
    return _framed(rows, template, refusal)


def _with_spaces_moved(rows: pl.DataFrame, template: Template) -> pl.DataFrame:
    moved = []
    doubtful = pl.col("x0").str.ends_with(" ") & ~pl.col("x0_is_ids") & ~pl.col("y_is_ids")
    doubtful &= ~pl.col("is_sampled") & template.ends_with_state
    for row, state, first, listed in rows.filter(doubtful)["row", "x0", "y", "y_any"].iter_rows():
        counts = (template.vocabulary.space_that_joins(state, text) for text in listed or [first])
        if count := max(counts):
            texts = [" " * count + text for text in listed or [first]]
            (kept,) = template.encode_states([state[:-count]])
            moved.append((row, state[:-count], list(kept), texts[0], listed and texts))
    if not moved:
        return rows
    log.warning(
        "The state's trailing space has moved to the start of the target%s, because the "
        "tokenizer joins a space to the word after it.",
        f" in {len(moved):,} of {rows.height:,} pairs" if rows.height > 1 else "",
    )
    schema = rows.select("row", "x0", "x0_ids", "y", "y_any").schema
    return rows.update(pl.DataFrame(moved, schema, orient="row"), on="row")


def _framed(rows: pl.DataFrame, template: Template, refusal: Refusal) -> pl.DataFrame:
    needed = rows
    if template.is_plain:
        needed = rows.filter(pl.col("x0_ids").list.first().is_in(list(template.spare_start[:1])))
    place = lru_cache(1024)(lambda *state: _place(template, *state))  # a state's rows lie together
    schema = rows.select(
        "row", "x0_ids", "typed", "messages", "x0_is_placed", *FRAME_COLUMNS
    ).schema
    changes = []
    for chunk in needed["row", "x0_ids", "x0", "x0_is_ids", "messages", "is_sampled"].iter_slices(
        CHUNK
    ):
        columns = []
        for row, ids, *rest in chunk.iter_rows():
            try:
                columns.append({"row": row, **place(tuple(ids), *rest)})
            except InputError as error:
                raise refusal(row, str(error).rstrip(".")) from None
        changes.append(pl.DataFrame(columns, schema=schema))
    return rows.update(pl.concat(changes), on="row") if changes else rows


def _place(
    template: Template,
    given: Tokens,
    text: str | None,
    is_ids: bool,
    messages: str | None,
    is_sampled: bool,
) -> dict[str, Any]:
    if messages and template.chat:
        template.chat.check_keeps(messages)
    ids, frame, is_placed = given, None, False
    sampled = template.vocabulary.decode(given) if is_sampled and not template.is_plain else ""
    if text and text in (sampled, sampled.removeprefix(" ")) and not text.endswith(BROKEN):
        # It keeps its sampled ids, and so its length and its pair's id.
        text = sampled.removeprefix(" ") if template.has_space_before_state else sampled
        in_place, frame = template.place_text(text, messages)
        if frame is None and in_place != given:
            frame = template.layout.frame(in_place)
        is_placed = True
    elif text and not template.is_plain:
        ids, frame = template.place_text(text, messages)
        is_placed = not is_ids or ids == given
    if not is_placed:
        ids, frame = given, template.place_ids(given, messages)
        is_placed = bool(text) and not is_ids
        text = text if is_placed else template.decode_state(given)
    if not ids:
        raise InputError("the template trims the whole state away")
    if messages:  # where the state was given as ids, its turn is still empty
        *earlier, last = json.loads(messages)
        messages = json.dumps([*earlier, last | {"content": text}])
    columns = {"x0_ids": list(ids), "x0_is_placed": is_placed, "typed": text, "messages": messages}
    return columns | _frame_columns(frame, template)


def _frame_columns(frame: Frame | None, template: Template) -> dict[str, Any]:
    if frame is None:
        return {}
    parts = (frame.before, frame.after, frame.unprompted)
    if unknown := {token for part in parts for token in part} - template.vocabulary.texts.keys():
        raise InputError(f"its input has the id {min(unknown)}, which the model lacks")
    return dict(zip(FRAME_COLUMNS, map(list, parts), strict=True))
