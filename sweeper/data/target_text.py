"""Encodes a text target as the ids that it adds to its pair's whole input."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import polars as pl

from sweeper.core.goal import Goal, Tokens
from sweeper.core.text import format_rows
from sweeper.data.tokenize import CHUNK, Refusal
from sweeper.model.template import Template
from sweeper.store.columns import IDS


def encode_targets(
    rows: pl.DataFrame, template: Template, goal: Goal, refusal: Refusal
) -> pl.DataFrame:
    """Set `y_ids`, `y_any_ids` and `choices_ids` from their text, in rows with their frames."""
    encoded = _encode_lists(
        rows.filter(~pl.col("y_is_ids")),
        pl.coalesce("y_any", pl.concat_list("y")),
        template,
        goal,
        refusal,
    )
    ids = pl.col("ids")
    listed = pl.when(pl.col("y_any").is_not_null()).then(ids)
    rows = rows.update(encoded.select("row", y_ids=ids.list.first(), y_any_ids=listed), on="row")
    unencoded = rows.filter(pl.col("choices").is_not_null(), pl.col("choices_ids").is_null())
    encoded = _encode_lists(unencoded, pl.col("choices"), template, goal, refusal)
    return rows.update(encoded.select("row", choices_ids=ids), on="row")


def _encode_lists(
    rows: pl.DataFrame, lists: pl.Expr, template: Template, goal: Goal, refusal: Refusal
) -> pl.DataFrame:
    """Return each `row` with its `y_any`, and the `ids` of each text in its list."""
    is_typed = pl.col("x0_is_placed") & ~pl.col("is_sampled")
    texts = rows.select("row", "typed", "messages", "prefill", is_typed=is_typed, targets=lists)
    columns = [pl.Series(dtype=pl.List(IDS))]
    problems: dict[int, str] = {}
    for chunk in texts.iter_slices(CHUNK):
        by_row: dict[int, list[list[int]]] = {row: [] for row in chunk["row"]}
        for row, ids, problem in encode_texts(chunk.explode("targets"), template, goal):
            by_row[row].append(list(ids or ()))
            if problem:
                problems.setdefault(row, problem)
        columns.append(pl.Series(list(by_row.values()), dtype=pl.List(IDS)))
    if problems:
        first, *others = problems
        more = f". There is a problem with the target in {format_rows(others)} too" * bool(others)
        raise refusal(first, problems[first] + more)
    return rows.select("row", "y_any", ids=pl.concat(columns))


def encode_texts(
    targets: pl.DataFrame, template: Template, goal: Goal
) -> Iterator[tuple[int, Tokens | None, str | None]]:
    """Yield each target's row, its ids, and what is wrong with them, if anything."""
    vocabulary, chat = template.vocabulary, template.chat
    then = goal.reasoning.then if goal.reasoning else ""
    comes_later = bool(goal.within or (goal.reasoning and not then))  # after the model's own words

    @lru_cache(1024)
    def render_context(state: str | None, messages: str | None, prefill: str | None) -> str:
        return template.text("", state or "", messages, prefill) + then

    @lru_cache(1024)
    def render_reply(text: str, prefill: str | None) -> str:
        if chat is None or not template.starts_reply(prefill):
            return text
        if comes_later:  # within a reply, nothing is trimmed
            return text if text[:1].isspace() else chat.space_before_reply + text
        return chat.reply(text)

    contexts = [render_context(*row) for row in targets["typed", "messages", "prefill"].iter_rows()]
    texts = list(map(render_reply, targets["targets"], targets["prefill"]))
    appended = vocabulary.encode_appended(contexts, texts)
    # A state's ids, given or sampled, already say where it ends.
    ends_with_ids = ~targets["is_typed"] & targets["prefill"].is_null()
    ends_with_ids &= template.ends_with_state and not template.is_alone
    alone = [n for n, ids in enumerate(appended) if ends_with_ids[n] or (comes_later and not ids)]
    for n, ids in zip(
        alone, vocabulary.encode_continuations([texts[n] for n in alone]), strict=True
    ):
        appended[n] = ids
    decoded = vocabulary.decode_all([ids or () for ids in appended])
    for (row, given, prefill), context, text, added, said in zip(
        targets["row", "targets", "prefill"].iter_rows(),
        contexts,
        texts,
        appended,
        decoded,
        strict=True,
    ):
        problem = None
        if given.split() != text.split():
            problem = f"the chat template rewrites the reply {given!r:.60} as {text!r:.60}"
        elif added is None:
            problem = _explain_joining(context, text, template, then, prefill)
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


def _explain_joining(
    context: str, target: str, template: Template, then: str, prefill: str | None
) -> str:
    remedy = "write the chat out as prompt.template, ending where a token does"
    if then or prefill or template.prefill:
        remedy = (
            f"move the end of {'goal.reasoning.then' if then else 'the prefill'} into the target"
        )
    elif template.ends_with_state:
        remedy = "move the end of the state into the target, or start a new word with a space"
    elif not template.chat:
        remedy = "move the end of prompt.template into the target"
    return (
        f"it is not clear which tokens the target is. With {target!r:.40} after it, the input "
        f"...{context[-20:]!r} is cut into other tokens. Either {remedy}, or give y_ids"
    )
