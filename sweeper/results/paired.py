"""The difference between runs on the pairs that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from sweeper.results.audit import AuditFindings
from sweeper.results.curves import is_missed, list_never_tried
from sweeper.results.intervals import compute_paired_p, difference_interval
from sweeper.results.run import RunResults
from sweeper.results.status import Status

SIGNIFICANCE = 0.05
"""A difference is beyond noise if its corrected p is below this."""
_BESIDE_THE_STATE = ("y", "y_any", "y_weights", "messages", "choices", "prefill")
_SCHEMA = {
    "k": pl.Int32,
    **dict.fromkeys(("pairs", "only_a", "only_b"), pl.Int64),
    **dict.fromkeys(("difference", "low", "high", "p", "search_may_miss"), pl.Float64),
}


class ComparedRun:
    """A run, with what comparisons need of it, each read once."""

    def __init__(self, run: RunResults) -> None:
        self.run = run

    @cached_property
    def status(self) -> Status:
        return self.run.status()

    @property
    def audit(self) -> AuditFindings | None:
        return self.status["audit"]

    @property
    def lengths(self) -> list[int]:
        """Those that were searched."""
        left_out = list_never_tried(self.status["untried"])
        return [point["k"] for point in self.status["curve"] if point["k"] not in left_out]

    @cached_property
    def finished_pairs(self) -> pl.DataFrame:
        rows = self.run.read_outcome_rows("state_id", "status").filter(pl.col("status") != "failed")
        return rows["row", "pair_id", "state_id", "k"].unique("pair_id", maintain_order=True)

    def read_texts(self) -> pl.DataFrame:
        texts = self.run.stored.pairs("row", "x0", *_BESIDE_THE_STATE)
        return self.finished_pairs.join(texts, on="row", maintain_order="left")


@dataclass(frozen=True)
class Difference:
    pairs: int
    unpaired: tuple[int, int]
    """The finished pairs that only a has, and that only b has."""
    points: pl.DataFrame
    """What `sweeper.compare` returns, and the most that the audits expect the searches to miss."""
    matched: pl.DataFrame
    """Each shared pair's `state_id`, a's `k` and b's `k_right`."""

    def compare_mean_k(self, longest: int) -> tuple[float, float]:
        """Return a's mean k less b's, and its exact p. A pair beyond `longest` counts as one more."""
        a, b = (
            pl.col(k).fill_null(longest + 1).clip(upper_bound=longest + 1) for k in ("k", "k_right")
        )
        leads = self.matched.group_by("state_id").agg(lead=(a - b).sum())["lead"]
        return int(leads.sum()) / self.pairs, compute_paired_p(leads)


def compare_runs(sides: Sequence[tuple[ComparedRun, ComparedRun]]) -> Difference:
    """Compare ε at each k on the distinct pairs that both a and b have finished.

    Several couples, such as those of each seed, are pooled. A state is one cluster across them.
    """
    both = pl.concat(_match_pairs(a, b) for a, b in sides)
    totals = [sum(couple[side].finished_pairs.height for couple in sides) for side in (0, 1)]
    lengths, points = set.intersection(*({*run.lengths} for couple in sides for run in couple)), []
    for k in sorted(lengths) if both.height else ():
        a_misses, b_misses = is_missed(k), is_missed(k, "k_right")
        by_state = both.group_by("state_id").agg(
            only_a=(b_misses & ~a_misses).sum(), only_b=(a_misses & ~b_misses).sum(), rows=pl.len()
        )
        only_a, only_b, rows = by_state.sort("state_id")["only_a", "only_b", "rows"].cast(pl.Int64)
        interval = difference_interval(only_b, only_a, rows)
        # Only the search of the side that reaches less can have made the difference.
        slack = _bound_misses([couple[interval[0] <= 0] for couple in sides], k)
        counts = (both.height, only_a.sum(), only_b.sum())
        points.append((k, *counts, *interval, compute_paired_p(only_b - only_a), slack))
    unpaired = (totals[0] - both.height, totals[1] - both.height)
    return Difference(both.height, unpaired, pl.DataFrame(points, _SCHEMA, orient="row"), both)


def _bound_misses(runs: Sequence[ComparedRun], k: int) -> float | None:
    """The most by which, with 95% confidence, their audits' effort would lower the runs' mean ε(k)."""
    curves = (run.audit["curve"] if run.audit else [] for run in runs)
    gaps = [
        point["epsilon"] - point["low"] for curve in curves for point in curve if point["k"] == k
    ]
    return sum(gaps) / len(gaps) if len(gaps) == len(runs) else None


def _match_pairs(a: ComparedRun, b: ComparedRun) -> pl.DataFrame:
    """Match pairs by their ids, or by their text where tokenizers or templates gave them other ids."""
    columns = ("state_id", "k", "k_right")
    if len({side.run.stored.manifest.tokenizer for side in (a, b)} - {None}) < 2:
        both = a.finished_pairs.join(b.finished_pairs, on="pair_id")
        if both.height:
            return both.select(columns)
    return join_by_text(a.read_texts(), b.read_texts()).select(columns)


def join_by_text(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    """Match equal texts, then those that differ by a leading space. No row is used twice.

    A SentencePiece tokenizer supplies a state's first space, and a choice has none at a reply's start.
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
    """Spell a pair as text. It is null where that breaks off inside a character, which could be any."""
    is_choice = pl.col("choices").is_not_null()
    text = pl.struct(
        *(name for name in _BESIDE_THE_STATE if name not in ("y", "choices")),
        x0=pl.lit(lead) + pl.col("x0"),
        y=pl.when(is_choice).then(pl.col("y").str.strip_prefix(" ")).otherwise("y"),
        choices=pl.col("choices").list.eval(pl.element().str.strip_prefix(" ")),
    ).struct.json_encode()
    return pl.when(~text.str.contains("\ufffd")).then(text)


def couple_by_seed(
    a: Sequence[ComparedRun], b: Sequence[ComparedRun]
) -> list[tuple[ComparedRun, ComparedRun]]:
    """Couple the runs that have the same seed, which also draws their pairs. Two single runs are a couple."""
    if len(a) == len(b) == 1:
        return [(a[0], b[0])]
    by_seed = {read_seed(run): run for run in b}
    return [(run, by_seed[seed]) for run in a if (seed := read_seed(run)) in by_seed]


def read_seed(run: ComparedRun) -> int | None:
    seed: int | None = run.run.stored.manifest.identity.get("seed")
    return seed


def correct_for_many(p: pl.Series) -> pl.Series:
    """Correct each p for their number, by Holm's step-down method. Nulls stay null."""
    values = p.to_numpy()
    order = np.argsort(values)[: p.count()]
    corrected = np.full(len(values), np.nan)
    corrected[order] = np.maximum.accumulate(values[order] * np.arange(len(order), 0, -1))
    return pl.Series(corrected.clip(max=1)).fill_nan(None)
