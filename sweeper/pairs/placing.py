"""Puts each row in its template, so that the model gets the ids of the text as a whole."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.core.rules import Frame
from sweeper.model.template import Template
from sweeper.pairs.frame import FRAME_COLUMNS
from sweeper.store.columns import IDS

log = logging.getLogger(__name__)

Refusal = Callable[[int, str], InputError]
"""Makes the error for a `row` and its problem."""

_CHUNK = 20_000


def placed(rows: pl.DataFrame, template: Template, refusal: Refusal) -> pl.DataFrame:
    """Adds a frame's ids and its `typed` state, and `x0_is_placed` where text gave the state's ids.

    For each of x0 and y, `rows` has the text or null, its `_ids` when it is encoded by itself, and
    `_is_ids` where the user gave those. It also has `row`, `source` and `messages`.
    """
    empty = [pl.lit(None, IDS).alias(name) for name in FRAME_COLUMNS]
    apart = rows.with_columns(*empty, typed=pl.lit(None, pl.String), x0_is_placed=False)
    joined, moved = _with_spaces_moved(apart, template)
    joined = _framed(joined, template, refusal)
    if template.joins:
        if moved:
            log.warning(
                "The state's trailing space has moved to the start of the target%s, because the "
                "tokenizer joins a space to the word after it.",
                f" in {moved:,} of {rows.height:,} pairs" if rows.height > 1 else "",
            )
        return joined
    if moved or joined["before_ids"].count():
        log.warning(
            "This run keeps the first release's way of encoding each piece of text by itself, which "
            "here gives ids that the whole text would not. For those, start a new run."
        )
    return apart


def _with_spaces_moved(rows: pl.DataFrame, template: Template) -> tuple[pl.DataFrame, int]:
    vocabulary, moved = template.vocabulary, []
    doubtful = pl.col("x0").str.ends_with(" ") & ~pl.col("x0_is_ids") & ~pl.col("y_is_ids")
    own = rows.filter(doubtful & template.ends_with_state).select("row", "x0", "y", "y_any")
    for row, state, first, listed in own.iter_rows():
        if count := max(vocabulary.space_that_joins(state, text) for text in listed or [first]):
            texts = [" " * count + text for text in listed or [first]]
            ids = list(map(list, vocabulary.encode_continuations(texts)))
            (kept,) = vocabulary.encode_states([state[:-count]])
            moved.append((row, state[:-count], list(kept), texts[0], ids[0], listed and ids))
    schema = rows.select("row", "x0", "x0_ids", "y", "y_ids", "y_any_ids").schema
    changes = pl.DataFrame(moved, schema, orient="row")
    return (rows.update(changes, on="row") if moved else rows), len(moved)


def _framed(rows: pl.DataFrame, template: Template, refusal: Refusal) -> pl.DataFrame:
    first_id = pl.col("x0_ids").list.first()
    needed = rows.filter(first_id == pl.lit(template.spare_bos)) if template.is_plain else rows
    place = lru_cache(1024)(lambda *state: _place(template, *state))  # a state's rows lie together
    schema = rows.select(
        "row", "x0_ids", "typed", "messages", "x0_is_placed", *FRAME_COLUMNS
    ).schema
    changes = []
    for chunk in needed["row", "x0_ids", "x0", "x0_is_ids", "messages", "source"].iter_slices(
        _CHUNK
    ):
        own = []
        for row, ids, *rest, source in chunk.iter_rows():
            try:
                own.append({"row": row, **place(tuple(ids), *rest, source is not None)})
            except InputError as error:
                raise refusal(row, str(error).rstrip(".")) from None
        changes.append(pl.DataFrame(own, schema=schema))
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
    if text and is_sampled:  # it keeps its sampled ids, and so its length and its pair's id
        text = text.removeprefix(" ") if template.has_space_before_state else text
        own, frame = template.place_text(text, None)
        if frame is None and own != given:
            frame = replace(template.layout.frame(own), text=text)
        is_placed = True
    elif text and not template.is_plain:
        ids, frame = template.place_text(text, messages)
        is_placed = not is_ids or ids == given
    if not is_placed:
        ids, frame = given, template.place_ids(given, messages)
    if not ids:
        raise InputError("the template trims the whole state away")
    return {"x0_ids": list(ids), "x0_is_placed": is_placed, **_frame_columns(frame, template)}


def _frame_columns(frame: Frame | None, template: Template) -> dict[str, Any]:
    if frame is None:
        return {}
    parts = (frame.before, frame.after, frame.unprompted)
    if unknown := {token for part in parts for token in part} - template.vocabulary.texts.keys():
        raise InputError(f"its input has the id {min(unknown)}, which the model lacks")
    messages = frame.messages
    if messages:  # where the state was given as ids, its turn is still empty
        *earlier, last = json.loads(messages)
        messages = json.dumps([*earlier, last | {"content": frame.text}])
    ids = dict(zip(FRAME_COLUMNS, map(list, parts), strict=True))
    return {**ids, "typed": frame.text, "messages": messages}
