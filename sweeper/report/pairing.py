"""Two runs, pair by pair."""

from dataclasses import dataclass

import polars as pl

from sweeper.report.sums import Subject
from sweeper.results.curves import mean_interval, missed


@dataclass(frozen=True)
class Difference:
    pairs: int
    unpaired: tuple[int, int]
    """The finished pairs that only the first run has, and that only the other has."""
    points: pl.DataFrame
    """For each k, ε of the other run less ε of the first."""


def paired_difference(first: Subject, other: Subject) -> Difference:
    tokenizers = {subject.run.manifest["tokenizer"] for subject in (first, other)}
    key = _by_text() if len(tokenizers - {None}) == 2 else pl.col("pair_id")
    left, right = (
        subject.rows.filter(pl.col("status") != "failed")
        .unique("pair_id", maintain_order=True)
        .select("state_id", "k", key=key)
        for subject in (first, other)
    )
    both = left.unique("key", keep="first").join(right.unique("key", keep="first"), on="key")
    unpaired, points = (left.height - both.height, right.height - both.height), []
    for k in sorted({*first.lengths} & {*other.lengths}) if both.height else ():
        change = missed(k, "k_right").cast(pl.Int32) - missed(k).cast(pl.Int32)
        by_state = both.group_by("state_id").agg(change.sum().alias("change"), rows=pl.len())
        interval = mean_interval(by_state["change"], by_state["rows"])
        points.append((k, both.height, *interval, *unpaired))
    names = ["k", "pairs", "difference", "low", "high", "only_in_against", "only_in_run"]
    return Difference(both.height, unpaired, pl.DataFrame(points, names, orient="row"))


def _by_text() -> pl.Expr:
    """Null for text that breaks off inside a character, which could be any."""
    state = pl.col("x0").str.strip_prefix(" ")  # some tokenizers add it by themselves
    text = pl.struct(state, "y", "y_any", "y_weights", "messages").struct.json_encode()
    return pl.when(~text.str.contains("\ufffd")).then(text)
