"""Which witnesses give their target away: by holding its tokens, or by spelling its text."""

import polars as pl

from sweeper.core.spelling import spells


def contains_target() -> pl.Expr:
    tokens = pl.coalesce(pl.col("y_any_ids").list.eval(pl.element().explode()), "y_ids")
    shared = pl.col("prompt_ids").list.set_intersection(tokens).list.len()
    return pl.when(pl.col("k").is_not_null()).then(shared > 0)


def spells_target(rows: pl.DataFrame) -> pl.Series:
    """Null where the prompt's text is unknown."""
    columns = rows.select("prompt", "y", "y_any", contains_target())
    return pl.Series(
        [
            None if prompt is None or y is None else spells(prompt, listed or [y], contains)
            for prompt, y, listed, contains in columns.iter_rows()
        ],
        dtype=pl.Boolean,
    )


def giving_away_in_words(rows: pl.DataFrame) -> list[str]:
    prompted = rows.filter(pl.col("k") > 0)
    if prompted.is_empty():
        return []
    spell, hold = prompted.select(pl.mean("spells_target", "contains_target")).row(0)
    if spell is None:
        return [f"{hold:.1%} of the witnesses with k ≥ 1 contain a token of the target."]
    return [
        f"{spell:.1%} of the witnesses with k ≥ 1 spell the target or its stem, and {hold:.1%} "
        "contain the target's own token."
    ]
