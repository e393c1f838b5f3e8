"""Whether a job's targets suit its goal."""

import polars as pl

from sweeper.core.goal import Goal
from sweeper.model.template import Template
from sweeper.pairs.placing import Refusal


def check_targets(rows: pl.DataFrame, goal: Goal, refusal: Refusal) -> None:
    def stops_early(ids: pl.Expr) -> pl.Expr:
        start = ids.list.head(ids.list.len().fill_null(1) - 1)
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


def check_targets_follow_thinking(rows: pl.DataFrame, template: Template, refusal: Refusal) -> None:
    """With free tokens, a word in the thinking would otherwise count as the answer."""
    if (chat := template.chat) is None or not chat.stays_in_thinking(""):
        return
    for row, first, listed in rows["row", "y_ids", "y_any_ids"].iter_rows():
        if any(
            map(chat.stays_in_thinking, template.vocabulary.decode_all(listed or [first or []]))
        ):
            raise refusal(
                row,
                "the reply starts with a think block, in which the target could be met. Start it "
                "with the block's end, as in '</think>\\n\\nYes', or switch thinking off in "
                "prompt.chat_options",
            )
