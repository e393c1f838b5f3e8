"""Refuses rows that could mean two different pairs."""

from collections.abc import Sequence

import polars as pl

from sweeper.core.text import FORMULA, format_rows
from sweeper.model.template import Template
from sweeper.pairs.placing import CHUNK, Refusal

_TIDIED = r" ([.,!?]|n't)| ?(') ?"  # the spaces that older tokenizers dropped when they decoded


def check_text_beside_ids(rows: pl.DataFrame, template: Template, refusal: Refusal) -> None:
    """Where a row has both, one of them may have been edited. `rows` are as `placed` leaves them."""
    states = rows.filter("x0_is_ids", ~pl.col("x0_is_placed"))
    targets = rows.filter("y_is_ids")
    listed = targets.filter(pl.col("y_any").is_not_null())
    sizes_differ = pl.col("y_any").list.len() != pl.col("y_any_ids").list.len()
    sides = {
        "x0": states.select("row", text="x0", ids="x0_ids"),
        "y": targets.select("row", text="y", ids="y_ids"),
        "y_any": listed.filter(~sizes_differ)
        .select("row", text="y_any", ids="y_any_ids")
        .explode("text", "ids"),
    }
    for name, side in sides.items():
        edited = {
            row
            for chunk in side.filter(pl.col("text") != "").iter_slices(CHUNK)
            for row in _disagreeing_rows(chunk, template, is_reply=name != "x0")
        }
        if name == "y_any":
            edited.update(listed.filter(sizes_differ)["row"])
        if edited:
            raise refusal(
                min(edited),
                f"{name} is not the text of {name}_ids, in {format_rows(sorted(edited))}. If the "
                "text was edited, empty those rows' ids or drop the id columns; if not, empty the text",
            )


def check_apostrophes(rows: pl.DataFrame, refusal: Refusal) -> None:
    """For a CSV: our export guards a formula with one, and only ids tell it from the text's own."""
    state, target = (
        ~pl.col(f"{name}_is_ids") & pl.col(name).str.contains(f"^'{FORMULA}")
        for name in ("x0", "y")
    )
    if numbers := rows.filter(state | (target & pl.col("y_any").is_null()))["row"].to_list():
        raise refusal(
            numbers[0],
            f"in {format_rows(numbers)}, text starts with an apostrophe such as a CSV export puts in "
            "front of = + - or @. If it is not part of the text, remove it or keep the export's id "
            "columns; if it is, save the pairs as JSON Lines",
        )


def _disagreeing_rows(side: pl.DataFrame, template: Template, is_reply: bool) -> Sequence[int]:
    vocabulary = template.vocabulary
    for decode in (vocabulary.decode_all, vocabulary.decode_starts):
        decoded = pl.Series(decode(side["ids"].to_list()), dtype=pl.String)
        text, plain, guarded = map(_as_compared, (side["text"], decoded, "'" + decoded))
        side = side.filter(text != plain, text != guarded)
    texts = side["text"].to_list()
    ways = [vocabulary.encode_continuations(texts), template.encode_states(texts)]
    if is_reply and template.chat:
        ways.append(vocabulary.encode_continuations(list(map(template.chat.reply, texts))))
    return [
        row
        for row, ids, *encoded in zip(side["row"], side["ids"].to_list(), *ways, strict=True)
        if tuple(ids) not in encoded
        and tuple(ids) not in (vocabulary.start_ids + bare for bare in encoded)
    ]


def _as_compared(texts: pl.Series) -> pl.Series:
    """Without what decoding, or a trip through a CSV, can change."""
    tidied = texts.str.replace_all(_TIDIED, "${1}${2}")
    return tidied.str.replace_all("\r+\n", "\n").str.replace_all("\0", "\\x00", literal=True)
