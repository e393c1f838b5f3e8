"""Which witnesses give their target away: by holding its tokens, or by spelling its text."""

import polars as pl

from sweeper.core.spelling import spells


def contains_target() -> pl.Expr:
    tokens = pl.coalesce(pl.col("y_any_ids").list.eval(pl.element().explode()), "y_ids")
    shared = pl.col("prompt_ids").list.set_intersection(tokens).list.len()
    return pl.when(pl.col("k").is_not_null()).then(shared > 0)


def spells_target(rows: pl.DataFrame) -> pl.Series:
    """Tell whether each prompt spells its target. It is null where the prompt's text is unknown."""
    columns = rows.select("prompt", "y", "y_any", contains_target())
    return pl.Series(
        [
            None if prompt is None or y is None else spells(prompt, listed or [y], contains)
            for prompt, y, listed, contains in columns.iter_rows()
        ],
        dtype=pl.Boolean,
    )
