"""The export's columns that are worked out from what a run stores, such as target leakage."""

import polars as pl

from sweeper.config.record import asks_for_texts
from sweeper.core.constraints import Layout
from sweeper.core.spelling import spells
from sweeper.data.pair_frame import FRAME_COLUMNS
from sweeper.store.columns import IDS
from sweeper.store.manifest import Manifest
from sweeper.store.migrations import recover_probability


def add_derived_columns(rows: pl.DataFrame, manifest: Manifest) -> pl.DataFrame:
    is_explained = pl.col("explained_k") == pl.col("k")
    return rows.with_columns(
        contains_target=contains_target(),
        spells_target=spells_target(rows),
        input_ids=_assemble_input_ids(rows, manifest),
        probability=recover_probability(),
        base_loss=pl.when(pl.col("base_loss").is_finite()).then("base_loss"),
        compression=pl.when(pl.col("y_any_ids").is_null() & asks_for_texts(manifest)).then(
            pl.col("y_ids").list.len() / pl.col("k").clip(1)
        ),
        prompt_surprisal=pl.when(pl.col("k") == 0)
        .then(0.0)
        .when(is_explained)
        .then("prompt_surprisal"),
        margin_drops=pl.when(pl.col("k") == 0)
        .then(pl.lit([], pl.List(pl.Float64)))
        .when(is_explained)
        .then("margin_drops"),
        prompt_bits=pl.col("k") * pl.lit(manifest.alphabet, pl.Float64).log(2),
    )


def _assemble_input_ids(rows: pl.DataFrame, manifest: Manifest) -> pl.Series:
    layout = Layout() if manifest.layout is None else manifest.layout
    fixed = {name: pl.lit(list(getattr(layout, name)), IDS) for name in ("lead", "middle", "end")}
    slots = ("prompt_ids", "middle", "x0_ids")
    plain = pl.concat_list("lead", *(slots if layout.prompt_first else slots[::-1]), "end")
    prompted = pl.concat_list("before_ids", "prompt_ids", "after_ids")
    framed = pl.when(pl.col("k") == 0).then("unprompted_ids").otherwise(prompted)
    whole = pl.when(pl.col("unprompted_ids").list.len() > 0).then(framed).otherwise(plain)
    # Polars panics on joining a list to a column that is all null.
    filled = pl.col("prompt_ids", *FRAME_COLUMNS).fill_null([])
    return (
        rows.with_columns(filled, **fixed).select(pl.when(pl.col("k") >= 0).then(whole)).to_series()
    )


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
