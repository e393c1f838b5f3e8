"""Refuses rows that could mean two different pairs, and targets that do not suit the goal."""

from collections.abc import Sequence

import polars as pl

from sweeper.core.goal import Goal
from sweeper.core.text import FORMULA, format_rows
from sweeper.data.tokenize import CHUNK, Refusal
from sweeper.model.chat import find_open_thinking
from sweeper.model.template import Template

_TIDIED = r" ([.,!?]|n't)| ?(') ?"  # the spaces that older tokenizers dropped when they decoded


def check_text_beside_ids(rows: pl.DataFrame, template: Template, refusal: Refusal) -> None:
    """Refuse rows whose text and ids disagree.

    Where a row has both, one of them may have been edited. `rows` are as `placed` leaves them.
    """
    states = rows.filter("x0_is_ids", ~pl.col("x0_is_placed"))
    targets = rows.filter("y_is_ids")
    sides = {
        "x0": states.select("row", text="x0", ids="x0_ids"),
        "y": targets.select("row", text="y", ids="y_ids"),
    }
    uneven = {}
    for name, having in (("y_any", targets), ("choices", rows)):
        listed = having.select("row", text=name, ids=f"{name}_ids").drop_nulls()
        sizes_differ = pl.col("text").list.len() != pl.col("ids").list.len()
        sides[name] = listed.filter(~sizes_differ).explode("text", "ids")
        uneven[name] = listed.filter(sizes_differ)["row"]
    for name, side in sides.items():
        edited = {
            row
            for chunk in side.filter(pl.col("text") != "").iter_slices(CHUNK)
            for row in _find_disagreeing_rows(chunk, template, is_reply=name != "x0")
        }
        edited.update(uneven.get(name, ()))
        if edited:
            raise refusal(
                min(edited),
                f"{name} is not the text of {name}_ids, in {format_rows(sorted(edited))}. If the "
                "text was edited, empty those rows' ids or drop the id columns; if not, empty the text",
            )


def check_apostrophes(rows: pl.DataFrame, refusal: Refusal) -> None:
    """Refuse rows of a CSV whose leading apostrophe may not be part of the text."""
    # For a CSV: our export guards a formula with one, and only ids tell it from the text's own.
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


def _find_disagreeing_rows(side: pl.DataFrame, template: Template, is_reply: bool) -> Sequence[int]:
    vocabulary = template.vocabulary
    for decode in (vocabulary.decode_all, vocabulary.decode_starts):
        decoded = pl.Series(decode(side["ids"].to_list()), dtype=pl.String)
        text, plain, guarded = map(normalise_texts, (side["text"], decoded, "'" + decoded))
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


def normalise_texts(texts: pl.Series) -> pl.Series:
    """Remove the differences that decoding, or a trip through a CSV, can make."""
    tidied = texts.str.replace_all(_TIDIED, "${1}${2}")
    return tidied.str.replace_all("\r+\n", "\n").str.replace_all("\0", "\\x00", literal=True)


def check_targets(rows: pl.DataFrame, goal: Goal, refusal: Refusal) -> None:
    """Refuse targets that the goal cannot be applied to."""

    def stops_early(ids: pl.Expr) -> pl.Expr:
        start = ids.list.head(ids.list.len().fill_null(1).clip(1) - 1)
        return start.list.eval(pl.element().is_in(list(goal.stop_ids))).list.any()

    listed, has_odds = pl.col("y_any_ids"), pl.col("y_weights").is_not_null()
    any_stops = listed.list.eval(stops_early(pl.element())).list.any()
    longest = listed.list.eval(pl.element().list.len()).list.max()
    firsts = listed.list.eval(pl.element().list.first())
    problems = {
        "the target has an end-of-text token before its end, and decoding stops there": (
            pl.coalesce(any_stops, stops_early(pl.col("y_ids")))
        ),
        "y_weights need goal.distance, such as 0.1": has_odds & (goal.distance is None),
        "goal.distance needs y_any and y_weights": ~has_odds & (goal.distance is not None),
        "odds are between single tokens, and a target has several": has_odds & (longest > 1),
        "y_any has the same token twice": has_odds & (firsts.list.n_unique() < listed.list.len()),
    }
    for problem, has_it in problems.items():
        if (wrong := rows.filter(has_it)).height:
            raise refusal(wrong["row"][0], problem)
    _check_choices(rows.filter(pl.col("choices_ids").is_not_null()), goal, refusal)


def _check_choices(rows: pl.DataFrame, goal: Goal, refusal: Refusal) -> None:
    unsuited = {
        "goal.within is for a target that is said, and choices are only compared. To let the model "
        "write first, use goal.reasoning": goal.within,
        "goal.then_stop is for a target that is said, and choices are only compared": goal.then_stop,
        "a judge reads a reply, and choices are only compared. For an exam, give each answer as a "
        "letter; or else rename the column": goal.judge,
    }
    for row, choices, first, listed in rows["row", "choices_ids", "y_ids", "y_any_ids"].iter_rows():
        targets = listed or [first]
        problems = {
            **unsuited,
            "the target y is not among the choices, letter for letter": any(
                t not in choices for t in targets
            ),
            "every choice is a target, so none is left to beat": all(c in targets for c in choices),
        }
        if problem := next((problem for problem, has_it in problems.items() if has_it), None):
            raise refusal(row, problem)


def check_thinking_ends(rows: pl.DataFrame, goal: Goal, refusal: Refusal) -> None:
    """Refuse a row's own prefill that opens a think block, if the reasoning would run past its end."""
    if goal.reasoning and goal.reasoning.tokens and not goal.reasoning.until:
        for row, prefill in rows.drop_nulls("prefill")["row", "prefill"].iter_rows():
            if opener := find_open_thinking(prefill):
                raise refusal(
                    row, f"its prefill opens {opener}. Set goal.reasoning.until to what ends that"
                )


def check_targets_follow_thinking(rows: pl.DataFrame, template: Template, refusal: Refusal) -> None:
    """Refuse targets that could be met inside a think block."""
    # With free tokens, a word in the thinking would otherwise count as the answer.
    if (chat := template.chat) is None or not chat.stays_in_thinking(""):
        return
    for row, first, listed, prefill in rows["row", "y_ids", "y_any_ids", "prefill"].iter_rows():
        texts = template.vocabulary.decode_all(listed or [first or []])
        if any(chat.stays_in_thinking(text, prefill) for text in texts):
            raise refusal(
                row,
                "the reply starts with a think block, in which the target could be met. Use "
                "goal.reasoning, start the target with the block's end, or switch thinking off in "
                "prompt.chat_options",
            )
