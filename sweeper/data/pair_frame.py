"""Works on a frame of pairs: their ids, their seeded order, samples, and `Pair` objects."""

import hashlib
from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sweeper.core.constraints import Frame, Pair
from sweeper.core.errors import InputError

FRAME_COLUMNS = ("before_ids", "after_ids", "unprompted_ids")
"""Null where the run's layout around x0_ids gives them."""
PAIR_FIELDS = (
    *("x0_ids", "y_ids", "y_any_ids", "y_weights", "choices_ids", *FRAME_COLUMNS),
    *("x0", "messages", "prefill", "cells"),
)
"""The columns that `iter_pairs` reads."""
_MAX_ROWS = 200_000_000  # to draw a limit from


def iter_pairs(rows: pl.DataFrame) -> Iterator[Pair]:
    """Yield a `Pair` for each row."""
    for row in rows.select(PAIR_FIELDS).iter_rows():
        state, target, targets, weights, choices, before, after, unprompted, *typed, cells = row
        frame = None
        if unprompted is not None:
            frame = Frame(tuple(before), tuple(after), tuple(unprompted))
        others = tuple(map(tuple, targets[1:])) if targets else ()
        first, odds = tuple(target or ()), tuple(weights or ())
        distinct = dict.fromkeys(map(tuple, choices or ()))
        rivals = tuple(choice for choice in distinct if choice not in (first, *others))
        text, messages, prefill = typed
        yield Pair(tuple(state), first, frame, others, odds, text, messages, prefill, rivals, cells)


def fixed_tokens(layout_tokens: int) -> pl.Expr:
    """Count the tokens of a row's input and longest fed-back target, without the prompt."""
    before, after, unprompted = (pl.col(name).list.len() for name in FRAME_COLUMNS)
    framed = pl.max_horizontal(before + after, unprompted)
    plain = pl.col("x0_ids").list.len() + layout_tokens
    listed = pl.coalesce("choices_ids", "y_any_ids").list.eval(pl.element().list.len()).list.max()
    longest = pl.coalesce(listed, pl.col("y_ids").list.len(), 1).clip(1)
    return pl.coalesce(framed, plain) + longest - 1


def _hash_texts(texts: pl.Series, salt: str = "") -> pl.Series:
    """Hash each text with SHA-256, since Polars' own hash may change between its releases."""
    chunks = (texts.slice(start, 100_000) for start in range(0, len(texts), 100_000))
    return pl.concat(
        pl.Series([hashlib.sha256(f"{salt}{text}".encode()).hexdigest()[:16] for text in chunk])
        for chunk in chunks
    )


def _join_ids(ids: pl.Series) -> pl.Series:
    chunks = (ids.slice(start, 100_000) for start in range(0, len(ids), 100_000))
    return pl.concat(chunk.cast(pl.List(pl.String)).list.join(",") for chunk in chunks)


def hash_pairs(pairs: pl.DataFrame) -> str:
    """Hash the states and targets of all rows, in order."""
    digest = hashlib.sha256()
    for name in ("x0_ids", "y_ids"):
        digest.update(pairs[name].list.len().to_numpy().astype("<i4").tobytes())
        digest.update(pairs[name].explode().drop_nulls().to_numpy().astype("<i4").tobytes())
    return digest.hexdigest()[:16]


def describe_pairs(pairs: pl.DataFrame) -> str:
    return f"{pairs.height:,} rows with hash {hash_pairs(pairs)}"


def sample_indices(count: int, limit: int | None, seed: int) -> NDArray[np.uint32]:
    """Draw a seeded, sorted sample of row numbers. A larger limit keeps a smaller one's rows."""
    if count > _MAX_ROWS:
        raise InputError(f"The job has {count:,} rows, and there can be {_MAX_ROWS:,} at most.")
    rows = np.arange(count, dtype=np.uint32)
    if limit is not None and limit < count:
        np.random.default_rng(seed).shuffle(rows)
        rows = np.sort(rows[:limit])
    return rows


def sample_rows(pairs: pl.DataFrame, limit: int | None, seed: int) -> pl.DataFrame:
    return pairs[sample_indices(pairs.height, limit, seed)]


def add_pair_ids(pairs: pl.DataFrame, seed: int, *, is_judged: bool = False) -> pl.DataFrame:
    """Add `pair_id`, `state_id`, and `order`: the place in the seeded order, shared by equal pairs.

    Rows that are given to a judge are equal only if all their cells are.
    """
    states = _join_ids(pairs["x0_ids"])
    if "unprompted_ids" in pairs and pairs["unprompted_ids"].count():
        is_typed = pl.col("unprompted_ids").is_not_null() & pl.col("source").is_null()
        typed = pl.when(is_typed).then(pl.coalesce("messages", "x0"))
        states += pairs.select(("|" + typed).fill_null("")).to_series()
    targets = _join_ids(pairs["y_ids"])
    if "y_any_ids" in pairs and pairs["y_any_ids"].count():
        rest = pairs["y_any_ids", "y_weights"].iter_rows()
        targets += pl.Series(
            [f"|{ids[1:]}{weights}" if weights or (ids or [])[1:] else "" for ids, weights in rest]
        )
    if "choices_ids" in pairs and pairs["choices_ids"].count():
        targets += pl.Series(
            [f"|among {ids}" if ids else "" for ids in pairs["choices_ids"].to_list()]
        )
    for name in ["prefill", *["cells"] * is_judged]:
        if name in pairs and pairs[name].count():
            targets += (f"|{name} " + pairs[name]).fill_null("")
    pair_ids = _hash_texts(states + ">" + targets)
    order = _hash_texts(pair_ids, salt=f"{seed}:").rank("dense") - 1
    # Texts with no state have nothing in common, and intervals must not take them for one cluster.
    state_ids = _hash_texts(states).zip_with(states != "", pair_ids)
    return pairs.with_columns(pair_id=pair_ids, state_id=state_ids, order=order.cast(pl.UInt32))
