"""Encodes a text target as the ids that it adds to its pair's whole input."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import polars as pl

from sweeper.core.problem import Tokens
from sweeper.core.text import format_rows
from sweeper.data.tokenize import CHUNK, Refusal
from sweeper.model.template import Template


def encode_targets(
    rows: pl.DataFrame, template: Template, comes_later: bool, refusal: Refusal
) -> pl.DataFrame:
    """Set `y_ids` and `y_any_ids` from their text, in rows as `placed` leaves them.

    A target that `comes_later` may follow words of the model's own, and not the input itself.
    """
    texts = rows.filter(~pl.col("y_is_ids")).select(
        "row",
        "typed",
        "messages",
        is_typed=pl.col("x0_is_placed") & ~pl.col("is_sampled"),
        targets=pl.coalesce("y_any", pl.concat_list("y")),
        is_listed=pl.col("y_any").is_not_null(),
    )
    schema, changes = rows.select("row", "y_ids", "y_any_ids").schema, []
    problems: dict[int, str] = {}
    for chunk in texts.iter_slices(CHUNK):
        by_row: dict[int, list[list[int]]] = {row: [] for row in chunk["row"]}
        for row, ids, problem in _encode_chunk(chunk.explode("targets"), template, comes_later):
            by_row[row].append(list(ids or ()))
            if problem:
                problems.setdefault(row, problem)
        columns = zip(by_row.items(), chunk["is_listed"], strict=True)
        table = [(row, ids[0], ids if is_listed else None) for (row, ids), is_listed in columns]
        changes.append(pl.DataFrame(table, schema, orient="row"))
    if problems:
        first, *others = problems
        more = f". There is a problem with the target in {format_rows(others)} too" * bool(others)
        raise refusal(first, problems[first] + more)
    return rows.update(pl.concat(changes), on="row") if changes else rows


def _encode_chunk(
    targets: pl.DataFrame, template: Template, comes_later: bool
) -> Iterator[tuple[int, Tokens | None, str | None]]:
    """Yield each target's row, its ids, and what is wrong with them, if anything."""
    vocabulary, chat = template.vocabulary, template.chat

    @lru_cache(1024)
    def render_context(state: str | None, messages: str | None) -> str:
        return template.text("", state or "", messages)

    @lru_cache(1024)
    def render_reply(text: str) -> str:
        if chat is None:
            return text
        if comes_later:  # within a reply, nothing is trimmed
            return text if text[0].isspace() else chat.space_before_reply + text
        return chat.reply(text)

    contexts = [render_context(*state) for state in targets["typed", "messages"].iter_rows()]
    texts = list(map(render_reply, targets["targets"]))
    appended = vocabulary.encode_appended(contexts, texts)
    # A state's ids, given or sampled, already say where it ends.
    ends_with_ids = ~targets["is_typed"] & (template.ends_with_state and not template.is_alone)
    alone = [n for n, ids in enumerate(appended) if ends_with_ids[n] or (comes_later and not ids)]
    for n, ids in zip(
        alone, vocabulary.encode_continuations([texts[n] for n in alone]), strict=True
    ):
        appended[n] = ids
    decoded = vocabulary.decode_all([ids or () for ids in appended])
    for row, given, context, text, added, said in zip(
        targets["row"], targets["targets"], contexts, texts, appended, decoded, strict=True
    ):
        problem = None
        if given.split() != text.split():
            problem = f"the chat template rewrites the reply {given!r:.60} as {text!r:.60}"
        elif added is None:
            problem = _explain_joining(context, text, template)
        elif not added:
            problem = "nothing is left of the target once it is encoded as the reply"
        elif unknown := [token for token in added if token not in vocabulary.texts]:
            problem = f"the id {unknown[0]} in the target y is outside the model's vocabulary"
        elif said != text and _normalise(said) != _normalise(text):
            problem = f"the model cannot say the target {text!r:.60}: its tokens spell {said!r:.60}"
        yield row, added, problem


def _normalise(text: str) -> str:
    """Remove what a tokenizer may change while it still means the same text."""
    return unicodedata.normalize("NFC", text).replace(" ", "")


def _explain_joining(context: str, target: str, template: Template) -> str:
    remedy = "write the chat out as prompt.template, ending where a token does"
    if template.ends_with_state:
        remedy = "move the end of the state into the target, or start a new word with a space"
    elif not template.chat:
        remedy = "move the end of prompt.template into the target"
    return (
        f"it is not clear which tokens the target is. With {target!r:.40} after it, the input "
        f"...{context[-20:]!r} is cut into other tokens. Either {remedy}, or give y_ids"
    )
