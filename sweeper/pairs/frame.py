"""Gives rows of token ids their identity, and their place in the seeded order."""

import hashlib

import numpy as np
import polars as pl


def _hashes(texts: pl.Series, salt: str = "") -> pl.Series:
    """Written out here because Polars' own hash may change between its releases."""
    chunks = (texts.slice(start, 100_000) for start in range(0, len(texts), 100_000))
    return pl.concat(
        pl.Series([hashlib.sha256(f"{salt}{text}".encode()).hexdigest()[:16] for text in chunk])
        for chunk in chunks
    )


def _spelled(ids: pl.Series) -> pl.Series:
    chunks = (ids.slice(start, 100_000) for start in range(0, len(ids), 100_000))
    return pl.concat(chunk.cast(pl.List(pl.String)).list.join(",") for chunk in chunks)


def digest_of(pairs: pl.DataFrame) -> str:
    digest = hashlib.sha256()
    for name in ("x0_ids", "y_ids"):
        digest.update(pairs[name].list.len().to_numpy().astype("<i4").tobytes())
        digest.update(pairs[name].explode().drop_nulls().to_numpy().astype("<i4").tobytes())
    return digest.hexdigest()[:16]


def described(pairs: pl.DataFrame) -> str:
    return f"{pairs.height:,} rows with hash {digest_of(pairs)}"


def sample_rows(pairs: pl.DataFrame, limit: int | None, seed: int) -> pl.DataFrame:
    """A seeded sample, in input order. A larger limit keeps the rows of a smaller one."""
    if limit is None or limit >= pairs.height:
        return pairs
    return pairs[np.sort(np.random.default_rng(seed).permutation(pairs.height)[:limit])]


def identify(pairs: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Add `pair_id`, `state_id`, and `order`: the place in the seeded order, shared by equal pairs."""
    states = _spelled(pairs["x0_ids"])
    pair_ids = _hashes(states + ">" + _spelled(pairs["y_ids"]))
    order = _hashes(pair_ids, salt=f"{seed}:").rank("dense") - 1
    return pairs.with_columns(
        pair_id=pair_ids, state_id=_hashes(states), order=order.cast(pl.UInt32)
    )
