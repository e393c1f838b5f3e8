"""Puts each row in its template, so that the model gets the ids of the text as a whole."""

import json
import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import polars as pl

from sweeper.core.constraints import Frame
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.core.spelling import BROKEN
from sweeper.data.pair_frame import FRAME_COLUMNS
from sweeper.model.template import Template
from sweeper.store.columns import IDS

log = logging.getLogger(__name__)

Refusal = Callable[[int, str], InputError]
"""Makes the error for a `row` and its problem."""

CHUNK = 20_000


def tokenize_states(rows: pl.DataFrame, template: Template, refusal: Refusal) -> pl.DataFrame:
    """Tokenize each state within the template.

    For each of x0 and y, `rows` has the text or null, its `_ids`, and `_is_ids` where the user gave
    those. `x0_ids` of a text is the text encoded by itself. It also has `row`, `is_sampled`,
    `messages` and `prefill`. This adds the `FRAME_COLUMNS`, the state as it is `typed`, and
    `x0_is_placed` where that text gave its ids.
    """
    if template.chat:
        template.chat.validate()
    empty = [pl.lit(None, IDS).alias(name) for name in FRAME_COLUMNS]
    is_text = ~pl.col("x0_is_ids") & pl.col("x0").is_not_null()
    rows = _move_trailing_spaces(rows, template).with_columns(
        *empty, typed=pl.when(is_text).then("x0"), x0_is_placed=is_text
    )
    return _add_frames(rows, template, refusal)


def _move_trailing_spaces(rows: pl.DataFrame, template: Template) -> pl.DataFrame:
    """Move a state's last spaces to its target, where the tokenizer would join them to it."""
    moved = []
    ends_in_space = pl.col("x0").str.ends_with(" ") & ~pl.col("x0_is_ids") & ~pl.col("y_is_ids")
    ends_in_space &= ~pl.col("is_sampled") & pl.col("prefill").is_null() & template.ends_with_state
    candidates = rows.filter(ends_in_space)["row", "x0", "y", "y_any", "choices"]
    for row, state, first, *lists in candidates.iter_rows():
        texts = lists[1] or lists[0] or [first]
        if count := max(template.vocabulary.space_that_joins(state, text) for text in texts):
            space = " " * count
            (kept,) = template.encode_states([state[:-count]])
            spaced = (listed and [space + text for text in listed] for listed in lists)
            moved.append((row, state[:-count], list(kept), space + first, *spaced))
    if not moved:
        return rows
    log.warning(
        "The state's trailing space has moved to the start of the target%s, because the "
        "tokenizer joins a space to the word after it.",
        f" in {len(moved):,} of {rows.height:,} pairs" if rows.height > 1 else "",
    )
    schema = rows.select("row", "x0", "x0_ids", "y", "y_any", "choices").schema
    return rows.update(pl.DataFrame(moved, schema, orient="row"), on="row")


def _add_frames(rows: pl.DataFrame, template: Template, refusal: Refusal) -> pl.DataFrame:
    to_place = rows
    if template.is_plain:
        has_start = pl.col("x0_ids").list.first().is_in(list(template.spare_start[:1]))
        to_place = rows.filter(has_start | pl.col("prefill").is_not_null())
    # A state's rows lie together, so a small cache serves.
    place_cached = lru_cache(1024)(lambda *state: _place_state(template, *state))
    schema = rows.select(
        "row", "x0_ids", "typed", "messages", "x0_is_placed", *FRAME_COLUMNS
    ).schema
    changes = []
    states = to_place["row", "x0_ids", "x0", "x0_is_ids", "messages", "prefill", "is_sampled"]
    for chunk in states.iter_slices(CHUNK):
        columns = []
        for row, ids, *rest in chunk.iter_rows():
            try:
                columns.append({"row": row, **place_cached(tuple(ids), *rest)})
            except InputError as error:
                raise refusal(row, str(error).rstrip(".")) from None
        changes.append(pl.DataFrame(columns, schema=schema))
    return rows.update(pl.concat(changes), on="row") if changes else rows


def _place_state(
    template: Template,
    given: Tokens,
    text: str | None,
    is_ids: bool,
    messages: str | None,
    prefill: str | None,
    is_sampled: bool,
) -> dict[str, Any]:
    """Return one state's columns: its ids within the template, its text, and its frame."""
    if messages and template.chat:
        template.chat.check_roles(messages)
    ids, frame, is_placed = given, None, False
    is_plain = template.is_plain and not prefill
    sampled = template.vocabulary.decode(given) if is_sampled and not is_plain else ""
    if text and text in (sampled, sampled.removeprefix(" ")) and not text.endswith(BROKEN):
        # It keeps its sampled ids, and so its length and its pair's id.
        text = sampled.removeprefix(" ") if template.has_space_before_state else sampled
        in_place, frame = template.place_text(text, messages, prefill)
        if frame is None and in_place != given:
            frame = template.layout.frame(in_place)
        is_placed = True
    elif text and not is_plain:
        ids, frame = template.place_text(text, messages, prefill)
        is_placed = not is_ids or ids == given
    if not is_placed:
        ids, frame = given, template.place_ids(given, messages, prefill)
        is_placed = bool(text) and not is_ids
        text = text if is_placed else template.decode_state(given)
    if not (ids or template.is_alone):
        raise InputError("the template trims the whole state away")
    if messages:  # where the state was given as ids, its turn is still empty
        *earlier, last = json.loads(messages)
        messages = json.dumps([*earlier, last | {"content": text}])
    columns = {"x0_ids": list(ids), "x0_is_placed": is_placed, "typed": text, "messages": messages}
    return columns | _to_frame_columns(frame, template)


def _to_frame_columns(frame: Frame | None, template: Template) -> dict[str, Any]:
    if frame is None:
        return {}
    parts = (frame.before, frame.after, frame.unprompted)
    if unknown := {token for part in parts for token in part} - template.vocabulary.texts.keys():
        raise InputError(f"its input has the id {min(unknown)}, which the model lacks")
    return dict(zip(FRAME_COLUMNS, map(list, parts), strict=True))
