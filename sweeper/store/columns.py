"""The columns of the stored tables. A file that lacks one is read as if it held its default."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

IDS = pl.List(pl.Int32)
EXPLANATION_COLUMNS: dict[str, Any] = {
    "prompt_surprisal": pl.Float64,
    "margin_drops": pl.List(pl.Float64),
    "analysis_tokens": pl.Int64,
}
"""A witness is explained in a row of its own, and its pair is pending until then."""
ATTEMPT_COLUMNS: dict[str, Any] = {
    "order": pl.UInt32,
    "pair_id": pl.String,
    "attempt": pl.UInt32,
    "budgets": pl.String,
    "method": pl.String,
    "rung": pl.Int32,
    "k": pl.Int32,
    "reached": pl.Boolean,
    "prompt_ids": IDS,
    "loss": pl.Float64,
    "margin": pl.Float64,
    "rank": pl.Int32,
    "model_tokens": pl.Int64,
    "allowance": pl.Int64,
    "cut_short": pl.Boolean,
    "exhausted": pl.Boolean,
    "witness_k": pl.Int32,
    "prompt": pl.String,
    "pieces": pl.List(pl.String),
    "typeable": pl.Boolean,
    "needs_budget": pl.Int64,
    "error": pl.String,
    "traceback": pl.String,
    "search_version": pl.Int32,
    "engine": pl.String,
    "probability": pl.Float64,
    "matched": pl.Int32,
    "said_ids": IDS,
    "said": pl.String,
    "scale": pl.Float64,
    "price": pl.Int64,
    "target_tokens": pl.Int32,
    "reasoning_ids": IDS,
    "reasoning": pl.String,
    **EXPLANATION_COLUMNS,
    "awaits_explanation": pl.Boolean,
}
PAIR_COLUMNS: dict[str, Any] = {
    "row": pl.UInt32,
    "pair_id": pl.String,
    "state_id": pl.String,
    "x0_ids": IDS,
    "y_ids": IDS,
    "x0": pl.String,
    "y": pl.String,
    "source": pl.String,
    "messages": pl.String,
    "y_any_ids": pl.List(IDS),
    "y_any": pl.List(pl.String),
    "y_weights": pl.List(pl.Float64),
    "choices_ids": pl.List(IDS),
    "choices": pl.List(pl.String),
    "prefill": pl.String,
    "cells": pl.String,
    "before_ids": IDS,
    "after_ids": IDS,
    "unprompted_ids": IDS,
    "setup_tokens": pl.Int64,
    "order": pl.UInt32,
    "place": pl.UInt32,
    "growth": pl.UInt32,
    "held_out": pl.Boolean,
}
OWN = "own:"
"""In front of the name of each column of the pairs that is the user's own."""
_FIRST_INPUTS = ("row", "pair_id", "state_id", "x0_ids", "y_ids", "x0", "y", "source")
_LATER_INPUTS = ("messages", "y_any_ids", "y_any", "y_weights")
_LAST_INPUTS = ("choices_ids", "choices", "prefill")
INPUT_COLUMNS = (*_FIRST_INPUTS, *_LATER_INPUTS, *_LAST_INPUTS)
EXPORT_COLUMNS = (
    *_FIRST_INPUTS,
    *("status", "k", "prompt_ids", "prompt", "method", "base_loss", "base_rank", "loss", "margin"),
    *("verified", "contains_target", "model_tokens", "typeable", "proved_unreachable_k1"),
    *("in_curve", "error", "input_ids", "probability", "said_ids", "said"),
    *("nearest_prompt_ids", "nearest_margin", "nearest_matched", *_LATER_INPUTS),
    *("spells_target", "compression", "prompt_bits", *_LAST_INPUTS),
    *("reasoning_ids", "reasoning", "base_reasoning", "base_said"),
    *("prompt_surprisal", "margin_drops"),
)
"""A new one comes last, so that the others keep their places."""
DEFAULTS: dict[str, pl.Expr] = {"place": pl.col("order"), "growth": pl.lit(0)}
"""For the columns whose default is not null."""


def make_nulls(*names: str) -> list[pl.Expr]:
    """Make these columns of the pairs, with nothing in them."""
    return [pl.lit(None, PAIR_COLUMNS[name]).alias(name) for name in names]


def name_own_columns(
    stored: Sequence[str], taken: Sequence[str] = EXPORT_COLUMNS
) -> dict[str, str]:
    """Map the user's own columns to their names in a table. One that is taken gets `own_` in front."""
    own = {column: column.removeprefix(OWN) for column in stored if column.startswith(OWN)}
    for column, name in own.items():
        while own[column] in taken or (own[column] != name and OWN + own[column] in own):
            own[column] = f"own_{own[column]}"
    return own


def select_with_own(rows: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Select these columns, and after them the user's own."""
    own = name_own_columns(rows.columns)
    return pl.DataFrame([*rows[names], *(rows[column].alias(name) for column, name in own.items())])


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def to_parquet(frame: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return buffer.getvalue()


def read_columns(
    data: bytes,
    schema: Mapping[str, Any],
    names: Sequence[str],
    defaults: Mapping[str, pl.Expr] = DEFAULTS,
    rows: slice | pl.Expr | None = None,
) -> pl.DataFrame:
    """Read some columns of a Parquet file, with defaults for those that it lacks."""
    scan = pl.scan_parquet(data)
    if rows is not None:
        scan = scan[rows] if isinstance(rows, slice) else scan.filter(rows)
    present = scan.collect_schema()
    return (
        scan.with_columns(
            defaults.get(name, pl.lit(None)).cast(schema[name]).alias(name)
            for name in names
            if name not in present
        )
        .select(pl.selectors.by_name(names))
        .collect()
    )
