"""What a larger effort on a sample of a run's pairs says of the effort on all of them."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict, cast

import numpy as np
import polars as pl
from scipy.stats import hypergeom

from sweeper.results.curves import CurvePoint, is_missed
from sweeper.store.budget import BudgetSchedule
from sweeper.store.manifest import Manifest

DIRECTORY = "audits"
_TAIL = 0.025
_STRATA = (pl.col("k").is_null(), pl.col("k").is_not_null())


class AuditedPoint(CurvePoint):
    """A point of the run's curve, with the audit's estimate. The interval is the estimate's."""

    audited: float


class Effort(TypedDict):
    """What each pair of an audit could spend. Both are None where there was nothing to audit."""

    factor: float | None
    budget: str | None


class AuditFindings(Effort):
    """What `sweeper audit --json` prints."""

    sampled: int
    shortened: int
    could_get_shorter: int
    model_tokens: int
    curve: list[AuditedPoint]


def could_get_shorter() -> pl.Expr:
    """Select the rows for which a shorter prompt may exist."""
    # Nothing beats one token, since the pass with no prompt has been made.
    shortest_possible = pl.when("proved_unreachable_k1").then(2).otherwise(1)
    return (pl.col("k") > shortest_possible).fill_null(True)


def draw_sample(
    rows: pl.DataFrame, count: int, seed: int, least_misses: float = 0.2
) -> pl.DataFrame:
    """Draw the rows to audit.

    Misses get a row, and at least the share `least_misses`, since they alone decide the end of the curve.
    """
    candidates = rows.filter(could_get_shorter())
    shuffled = candidates[np.random.default_rng([seed, 1]).permutation(candidates.height)]
    misses, witnesses = (shuffled.filter(stratum) for stratum in _STRATA)
    fair = count * misses.height // max(1, shuffled.height)
    of_misses = misses.head(max(1, fair, math.ceil(count * least_misses), count - witnesses.height))
    return pl.concat([of_misses, witnesses.head(count - of_misses.height)])


def summarise_audit(
    rows: pl.DataFrame, lengths: Sequence[int], results: pl.DataFrame, effort: Effort
) -> AuditFindings:
    """Compare an audit's `results` with the `rows` of the audited run's curve."""
    again = results.select("row", found="k", cost="model_tokens", searched="pair_id")
    sample = rows.join(again, on="row")
    return {
        "sampled": sample.height,
        "shortened": sample.filter(pl.col("found") < pl.col("k").fill_null(1 << 30)).height,
        "could_get_shorter": rows.filter(could_get_shorter()).height,
        **effort,
        "model_tokens": int(sample.unique("searched")["cost"].sum()),
        "curve": cast(list[AuditedPoint], estimate_audited_curve(rows, sample, lengths).to_dicts()),
    }


def describe_effort(audit: Manifest, tries: Mapping[str, int] | None) -> Effort:
    """`tries` is that of the audit's status."""
    record = audit.audit
    assert record is not None, "every audit records its factor"
    if record.of == "cost":
        times = f"{record.factor:g} times " * (record.factor != 1)
        return {"factor": record.factor, "budget": f"{times}the run's cost"}
    return {"factor": record.factor, "budget": str(BudgetSchedule.of(audit.budgets, tries))}


def estimate_audited_curve(
    rows: pl.DataFrame, sample: pl.DataFrame, lengths: Sequence[int]
) -> pl.DataFrame:
    """Estimate the curve that the audit's effort would give on all rows, with exact intervals.

    `sample` is as it was drawn, with the k that was `found`.
    """
    rows, points = rows["k", "proved_unreachable_k1"], []
    for k in lengths:
        is_open = is_missed(k) & (k > 0) & ~(pl.col("proved_unreachable_k1") & (k == 1))
        parts = (rows, sample, sample.filter(~is_missed(k, "found")))
        counts = [[part.filter(is_open, stratum).height for part in parts] for stratum in _STRATA]
        # The strata that are not known in full share the chance of an error.
        tail = _TAIL / max(1, sum(drawn < population for population, drawn, _ in counts))
        likely, least, most = np.sum([_estimate_hits(tail, *count) for count in counts], axis=0)
        misses = rows.filter(is_missed(k)).height
        points.append((k, *((misses - gain) / rows.height for gain in (0, likely, most, least))))
    curve = pl.DataFrame(points, ["k", "epsilon", "audited", "low", "high"], orient="row")
    # Each k has its own part of the sample, so by chance the estimates can rise with k.
    return curve.with_columns(pl.col("audited").cum_min().clip("low", "high"))


def _estimate_hits(tail: float, population: int, drawn: int, hits: int) -> tuple[float, int, int]:
    """Estimate a stratum's hits, with the least and the most that an exact test does not reject."""
    if drawn in (0, population):
        return hits, hits, hits + population - drawn

    def first(holds: Callable[[int], bool]) -> int:
        return bisect_left(range(population + 1), True, key=holds)

    least = first(lambda n: hypergeom.sf(hits - 1, population, n, drawn) > tail)
    beyond = first(lambda n: hypergeom.cdf(hits, population, n, drawn) <= tail)
    return population * hits / drawn, least, beyond - 1
