"""What a larger effort on a sample of a run's pairs says of the effort on all of them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import polars as pl
from scipy.stats import hypergeom

from sweeper.core.errors import InputError
from sweeper.results.curves import missed
from sweeper.results.run import Run
from sweeper.store.columns import digest
from sweeper.store.folder import open_folder

DIRECTORY = "audits"
NO_PROOF = "An audit is still a search, not a proof: shorter prompts may exist that it missed too."
_TAIL = 0.025


def could_get_shorter() -> pl.Expr:
    """Nothing beats one token, since the pass with no prompt has been made."""
    shortest_possible = pl.when("proved_unreachable_k1").then(2).otherwise(1)
    return (pl.col("k") > shortest_possible).fill_null(True)


def fingerprint(rows: pl.DataFrame) -> str:
    """An audit holds only for the results that it sampled from."""
    return digest(rows["row", "pair_id", "k", "proved_unreachable_k1"].write_csv().encode())


def findings(rows: pl.DataFrame, lengths: Sequence[int], audit: Run | None) -> dict[str, Any]:
    """`rows` are those of the audited run's curve. There is no audit where none could get shorter."""
    results = audit.results() if audit else rows.clear()
    again = results.select("row", found="k", cost="model_tokens", searched="pair_id")
    sample = rows.join(again, on="row")
    return {
        "sampled": sample.height,
        "shortened": sample.filter(pl.col("found") < pl.col("k").fill_null(1 << 30)).height,
        "could_get_shorter": rows.filter(could_get_shorter()).height,
        "factor": audit and audit.manifest["audit"]["factor"],
        "model_tokens": sample.unique("searched")["cost"].sum(),
        "curve": audited_curve(rows, sample, lengths).to_dicts(),
    }


def audited_curve(rows: pl.DataFrame, sample: pl.DataFrame, lengths: Sequence[int]) -> pl.DataFrame:
    """`sample` is a random part of the rows that could get shorter, with the k that was `found`."""
    points = []
    for k in lengths:
        is_open = missed(k) & (k > 0) & ~(pl.col("proved_unreachable_k1") & (k == 1))
        misses, open_rows, tried = (
            rows.filter(missed(k)),
            rows.filter(is_open),
            sample.filter(is_open),
        )
        hits = tried.filter(~missed(k, "found")).height
        likely = open_rows.height * hits / tried.height if hits else 0
        least, most = _count_interval(open_rows.height, tried.height, hits)
        left = (misses.height - gained for gained in (0, likely, most, least))
        points.append((k, *(count / rows.height for count in left)))
    curve = pl.DataFrame(points, ["k", "epsilon", "audited", "low", "high"], orient="row")
    # Each k has its own part of the sample, so by chance the estimates can rise with k.
    return curve.with_columns(pl.col("audited").cum_min().clip("low", "high"))


def _count_interval(population: int, drawn: int, hits: int) -> tuple[int, int]:
    """The numbers of hits in the population that an exact two-sided test at 5% does not reject."""
    if not drawn:
        return 0, population
    counts = range(population + 1)
    least = bisect_left(
        counts, True, key=lambda n: hypergeom.sf(hits - 1, population, n, drawn) > _TAIL
    )
    beyond = bisect_left(
        counts, True, key=lambda n: hypergeom.cdf(hits, population, n, drawn) <= _TAIL
    )
    return least, beyond - 1


def largest_audit(run: Run, rows: pl.DataFrame) -> Run | None:
    """Of the finished audits of these very results, the one with the most effort."""
    audits = []
    for name in open_folder(run.location).names(DIRECTORY):
        if name.endswith(fingerprint(rows)):
            try:
                audit = Run(f"{run.location}/{DIRECTORY}/{name}")
            except InputError:  # it is only just starting
                continue
            if audit.results()["status"].is_in(["reached", "not_reached"]).all():
                audits.append(audit)
    return max(
        audits, key=lambda one: one.manifest["audit"]["factor"] * one.pairs().height, default=None
    )


def audit_in_words(found: dict[str, Any]) -> list[str]:
    if not found["could_get_shorter"]:
        return ["No pair could get shorter, so there is nothing to audit."]
    return [
        f"An audit searched {found['sampled']:,} of the {found['could_get_shorter']:,} pairs that "
        f"could get shorter again, with {found['factor']:g} times the budget and another seed, and "
        f"shortened {found['shortened']:,}. The audited ε estimates what that effort would leave "
        "on all of the run's pairs.",
        NO_PROOF,
    ]


def audit_table(found: dict[str, Any]) -> list[list[str]]:
    """A header, then a row for each k."""
    cells = ("{k}", "{epsilon:.4f}", "{audited:.4f}", "{low:.4f} to {high:.4f}")
    rows = [[cell.format(**point) for cell in cells] for point in found["curve"]]
    return [["k", "ε(k)", "audited ε(k)", "95% interval"], *rows]
