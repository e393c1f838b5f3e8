"""Answers a study's question: which of its settings is easier to steer, and how sure that is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import polars as pl

from sweeper.core.text import format_count
from sweeper.report.figures import draw_curves
from sweeper.report.section import Cells, Exhibit
from sweeper.results.curves import curve
from sweeper.results.paired import (
    SIGNIFICANCE,
    ComparedRun,
    compare_runs,
    correct_for_many,
    couple_by_seed,
)

_ALL_COMPARED = 12  # settings; of more, only neighbours in the order are
_NAMED = 6
_VERDICTS = {True: "yes", False: "no", None: "cannot tell"}
METHOD = (
    "Settings are ordered by mean k. Each two are compared on the pairs that they share, pooled "
    "over seeds, by an exact test that flips the sign of each state's difference in k. A difference "
    "is beyond noise if its p is below 0.05 after Holm's correction for the number of comparisons. "
    "It is also beyond the audits if, at some k, the gap in ε has an interval above 0 and is wider "
    "than the most that the harder setting's audits, with 95% confidence, expect more search to close."
)


@dataclass(frozen=True)
class Ranking:
    """Each setting is a list of runs that differ only in their seed."""

    settings: Mapping[str, Sequence[ComparedRun]]
    longest: int
    """The most tokens that every run allows. A pair that needs more counts as one more."""

    def measure(self) -> tuple[dict[str, float], pl.DataFrame]:
        """Return each setting's mean k, the least first, and a row for each comparison."""
        k = pl.col("k").fill_null(self.longest + 1).clip(upper_bound=self.longest + 1)
        means = {name: self._read_rows(name).select(k.mean()).item() for name in self.settings}
        means = dict(sorted(means.items(), key=lambda item: item[1]))
        couples = combinations(means, 2) if len(means) <= _ALL_COMPARED else pairwise(means)
        rows = pl.DataFrame([self._compare(*couple) for couple in couples], _SCHEMA, orient="row")
        adjusted = correct_for_many(rows["p"])
        is_real = (adjusted < SIGNIFICANCE) & (rows["difference"] > 0)
        return means, rows.with_columns(p_corrected=adjusted, beyond_noise=is_real).with_columns(
            beyond_audits=pl.col("beyond_noise") & pl.col("beyond_audits")
        )

    def make_exhibit(self) -> Exhibit:
        frames = []
        for name, runs in self.settings.items():
            lengths = sorted(set.intersection(*({*run.lengths} for run in runs)))
            frames.append(
                curve(self._read_rows(name), lengths).select(
                    pl.lit(name).alias("setting"), pl.all()
                )
            )
        numbers = pl.concat(frames)
        caption = (
            "ε against k for each setting, over all its seeds, with 95% intervals. Lower is "
            "easier to steer."
        )
        return Exhibit("study_curves", numbers, draw_curves(numbers, "setting"), caption)

    def _read_rows(self, name: str) -> pl.DataFrame:
        return pl.concat(
            run.run.read_outcome_rows("state_id", "status") for run in self.settings[name]
        )

    def _compare(self, easier: str, harder: str) -> tuple[object, ...]:
        couples = couple_by_seed(self.settings[harder], self.settings[easier])
        if not couples or not (difference := compare_runs(couples)).pairs:
            return easier, harder, 0, None, None, None
        gaps = difference.points.filter(pl.col("low") > 0)
        is_beyond = (gaps["difference"] > gaps["search_may_miss"] + 1e-12).any(ignore_nulls=False)
        return easier, harder, difference.pairs, *difference.compare_mean_k(self.longest), is_beyond


_SCHEMA = {
    **dict.fromkeys(("easier", "harder"), pl.String),
    "pairs": pl.Int64,
    **dict.fromkeys(("difference", "p"), pl.Float64),
    "beyond_audits": pl.Boolean,
}


def format_answer(means: Mapping[str, float], comparisons: pl.DataFrame) -> list[str]:
    named = [f"{name} ({mean:.2f})" for name, mean in means.items()]
    named = named if len(named) <= _NAMED else [*named[: _NAMED - 2], "…", named[-1]]
    separator = "; " if any("," in name for name in named) else ", "
    order = f"From the easiest to steer to the hardest, by mean k: {separator.join(named)}."
    paired, real = comparisons.filter(pl.col("pairs") > 0), comparisons.filter("beyond_noise")
    if paired.is_empty():
        return ["The settings share no pairs, so their order may be only noise.", order]
    if real.is_empty():
        return ["No difference is beyond noise, so these pairs do not settle the order.", order]
    lines = [
        f"{row['easier']} is easier to steer than {row['harder']}: beyond noise, "
        + {
            True: "and beyond the audits.",
            False: "but within what the audits say that the search misses.",
            None: "but with no audit to say whether it is the search's doing.",
        }[row["beyond_audits"]]
        for row in real.head(_NAMED).to_dicts()
    ]
    if real.height > _NAMED:
        lines.append(
            f"The table has {format_count(real.height - _NAMED, 'more difference')} beyond noise."
        )
    if rest := paired.height - real.height:
        others = f"{rest:,} differences are" if rest > 1 else "difference is"
        lines.append(f"The other {others} within noise.")
    return [order, *lines]


def tabulate_comparisons(comparisons: pl.DataFrame) -> Cells:
    rows = [
        [
            *(row["easier"], row["harder"], f"{row['pairs']:,}"),
            "" if row["p"] is None else f"{row['difference']:+.2f}",
            "" if row["p"] is None else f"{row['p_corrected']:.2g}",
            *(_VERDICTS[row[name]] for name in ("beyond_noise", "beyond_audits")),
        ]
        for row in comparisons.to_dicts()
    ]
    return [
        [
            "easier",
            "harder",
            "pairs",
            "gap in mean k",
            "corrected p",
            "beyond noise",
            "beyond the audits",
        ],
        *rows,
    ]
