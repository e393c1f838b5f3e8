"""Two runs, pair by pair."""

from dataclasses import dataclass

import polars as pl

from sweeper.report.aggregates import ReportedRun
from sweeper.results.curves import is_missed
from sweeper.results.intervals import difference_interval


@dataclass(frozen=True)
class Difference:
    """How two runs differ on the pairs that they share."""

    pairs: int
    unpaired: tuple[int, int]
    """The finished pairs that only the first run has, and that only the other has."""
    points: pl.DataFrame
    """For each k, ε of the other run less ε of the first."""


def compare_pairs(first: ReportedRun, other: ReportedRun) -> Difference:
    """Compare ε at each k on the distinct pairs that both runs have finished."""
    left, right = (
        subject.rows.filter(pl.col("status") != "failed").unique("pair_id", maintain_order=True)
        for subject in (first, other)
    )
    tokenizers = {subject.manifest.tokenizer for subject in (first, other)}
    if len(tokenizers - {None}) == 2:
        both = _join_by_text(left, right)
    else:
        both = left["pair_id", "state_id", "k"].join(right["pair_id", "k"], on="pair_id")
    unpaired, points = (left.height - both.height, right.height - both.height), []
    for k in sorted({*first.lengths} & {*other.lengths}) if both.height else ():
        before, after = is_missed(k), is_missed(k, "k_right")
        by_state = both.group_by("state_id").agg(
            rises=(after & ~before).sum(), falls=(before & ~after).sum(), rows=pl.len()
        )
        interval = difference_interval(*by_state.sort("state_id")["rises", "falls", "rows"])
        points.append((k, both.height, *interval, *unpaired))
    names = ["k", "pairs", "difference", "low", "high", "only_in_against", "only_in_run"]
    return Difference(both.height, unpaired, pl.DataFrame(points, names, orient="row"))


def _join_by_text(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    """Match equal texts, then those whose states differ by one leading space. No row is used twice.

    A SentencePiece tokenizer supplies that space itself, so its state is written without it.
    """
    matches = []
    for left_lead, right_lead in (("", ""), (" ", ""), ("", " ")):
        keyed_left, keyed_right = (
            rows.select("pair_id", "state_id", "k", text=_spell_pair(lead)).unique(
                "text", keep="first", maintain_order=True
            )
            for rows, lead in ((left, left_lead), (right, right_lead))
        )
        matches.append(matched := keyed_left.join(keyed_right, on="text"))
        left = left.join(matched, on="pair_id", how="anti", maintain_order="left")
        right = right.join(
            matched, left_on="pair_id", right_on="pair_id_right", how="anti", maintain_order="left"
        )
    return pl.concat(matches)


def _spell_pair(lead: str) -> pl.Expr:
    """Spell a pair as text.

    It is null where that breaks off inside a character, which could be any.
    """
    state = (pl.lit(lead) + pl.col("x0")).alias("x0")
    text = pl.struct(state, "y", "y_any", "y_weights", "messages").struct.json_encode()
    return pl.when(~text.str.contains("\ufffd")).then(text)
