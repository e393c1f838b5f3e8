"""The report's parts that look at a curve another way: by a column, and by surprisal."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from sweeper.core.text import format_count, format_list, make_visible
from sweeper.report.aggregates import ReportedRun, add_titles, stack_numbers
from sweeper.report.charts import CHARTS
from sweeper.report.figures import EPSILON, add_legend, draw_by_group, split_runs
from sweeper.report.section import Exhibit, Section, TextTable
from sweeper.report.style import format_label, panels, series
from sweeper.results.curves import curve, list_never_tried

_MOST_DRAWN = 8  # values of a column
_MOST_LISTED = 200
_THRESHOLDS = 40
_EXAMPLES = 5
_NO_VALUE = "(none)"


def make_column_section(subjects: Sequence[ReportedRun], column: str) -> Section:
    numbers = stack_numbers(subjects, partial(_split_curve, column=column))
    name = "epsilon_by_" + re.sub(r"[^\w-]+", "_", column)[:60]
    name += "_column" * (name in (*(chart.name for chart in CHARTS), "epsilon_by_surprisal"))
    title, shown = (
        f"The curve by {make_visible(column, spaces=False)}",
        add_titles(numbers, subjects),
    )
    if numbers.is_empty():
        return Section(title, ["No pair counts yet."])
    # The area under ε is the mean of k, with a miss as one more than the longest.
    widths = pl.col("k").diff().shift(-1).fill_null(1)
    means = (
        shown.group_by("run", "value", maintain_order=True)
        .agg(
            pl.first("pairs"),
            pl.last("epsilon", "low", "high", "k"),
            mean_k=(pl.col("epsilon") * widths).sum(),
        )
        .sort("run", "mean_k", maintain_order=True)
    )
    largest = (
        means.group_by("value", maintain_order=True)
        .agg(pl.sum("pairs"))
        .top_k(_MOST_DRAWN, by=["pairs", "value"])["value"]
    )
    caption = f"ε against k for each value of {column}, with 95% intervals."
    if (count := means["value"].n_unique()) > _MOST_DRAWN:
        caption += f" Of {count:,} values, the {_MOST_DRAWN} commonest are drawn; the CSV has all."
    figure = draw_by_group(
        shown.filter(pl.col("value").is_in(largest.implode())), "value", format_label(column)
    )
    rows = [
        [
            *(
                row["run"],
                make_visible(row["value"], spaces=False),
                f"{row['pairs']:,}",
                f"{row['mean_k']:.2f}",
            ),
            "ε({k}) = {epsilon:.3f} ({low:.3f} to {high:.3f})".format(**row),
        ]
        for row in means.head(_MOST_LISTED).to_dicts()
    ]
    cells = [["run", column, "pairs", "mean k", "at the longest prompt"], *rows]
    cut = f"The table has {_MOST_LISTED} of {means.height:,} rows, and the CSV has them all."
    return Section(
        title,
        [
            f"{rows['run'][0]}: " * bool(subjects[1:]) + _describe_extremes(rows, shown)
            for rows in means.partition_by("run")
        ],
        [cut] * (means.height > _MOST_LISTED),
        [TextTable(cells if subjects[1:] else [row[1:] for row in cells], name=name)],
        [
            Exhibit(
                name,
                numbers.rename({"value": column} if column not in numbers else {}),
                figure,
                caption,
            )
        ],
        methods=(
            f"The pairs were split by their {column}. In mean k, a miss counts as one more than "
            "the longest prompt tried."
        ),
    )


def _split_curve(subject: ReportedRun, column: str) -> pl.DataFrame:
    points = subject.run.curve(by=column)
    points = points.filter(~pl.col("k").is_in(list_never_tried(subject.status["untried"])))
    values = (_NO_VALUE if value in (None, "") else str(value) for value in points.to_series())
    return pl.DataFrame([pl.Series("value", values, pl.String), *points[:, 1:]])


def _describe_extremes(means: pl.DataFrame, curves: pl.DataFrame) -> str:
    """Name one run's easiest and hardest values, and say whether their intervals tell them apart."""
    mean_k = pl.col("mean_k").round(9)
    extremes = [means.filter(mean_k == end) for end in (mean_k.min(), mean_k.max())]
    easiest, hardest = (
        format_list([f"“{make_visible(value, spaces=False)}”" for value in rows["value"]])
        + f" (mean k {rows['mean_k'][0]:.2f}, {format_count(int(rows['pairs'].sum()), 'pair')})"
        for rows in extremes
    )
    if means.height == 1:
        return f"There is one value, {easiest}."
    if easiest == hardest:
        return f"The values are all as hard to steer: {easiest}."
    easy, hard = (curves.join(rows, on=["run", "value"], how="semi") for rows in extremes)
    gaps = (
        easy.join(hard, on="k").group_by("k").agg(gap=(pl.col("low_right") - pl.col("high")).min())
    )
    verdict = (
        f"Their intervals are apart at k = {format_list(apart.sort().to_list())}."
        if len(apart := gaps.filter(pl.col("gap") > 0)["k"])
        else "Their intervals overlap at every k, so that may be chance."
    )
    return f"The easiest to steer is {easiest}, and the hardest {hardest}. {verdict}"


def make_surprisal_sections(subjects: Sequence[ReportedRun]) -> Iterator[Section]:
    if not (runs := [subject for subject in subjects if _has_surprisals(subject)]):
        return
    numbers = stack_numbers(subjects, _compute_epsilon_by_surprisal, only=runs)
    caption = (
        "The share of pairs with no known witness of at most so many bits, with 95% intervals. The "
        "search looks for short prompts, so likelier ones may exist."
    )
    rows, answers = (
        [["run", "bits for half of the pairs", "for nine in ten", "median bits a token"]],
        [],
    )
    for subject in runs:
        bits = subject.rows["prompt_surprisal"].fill_null(np.inf).sort()
        half, most = (bits[int(np.ceil(share * len(bits))) - 1] for share in (0.5, 0.9))
        rate = (
            subject.rows.filter(pl.col("k") > 0)
            .select((pl.col("prompt_surprisal") / pl.col("k")).median())
            .item()
        )
        rows.append(
            [
                subject.title,
                *(
                    f"{math.ceil(10 * b) / 10:.1f}" if b < np.inf else "not reached"
                    for b in (half, most)
                ),
                f"{rate:.1f}",
            ]
        )
        reach = (
            f"Half of the pairs are reached within {format_count(math.ceil(half), 'bit')}"
            if half < np.inf
            else "Fewer than half of the pairs are reached"
        )
        answers.append(
            f"{subject.title}: " * bool(subjects[1:])
            + f"{reach}, and the median witness has {rate:.1f} bits a token."
        )
    yield Section(
        "What control costs in bits",
        answers[:_EXAMPLES],
        tables=[TextTable(rows, name="surprisal")],
        exhibits=[
            Exhibit(
                "epsilon_by_surprisal",
                numbers,
                _draw_by_surprisal(add_titles(numbers, subjects)),
                caption,
            )
        ],
        methods=(
            "A prompt's surprisal is the negative base-2 logarithm of its probability under the model, "
            "given all that stands before it or, if nothing does, the start or end-of-text token."
        ),
    )


def _has_surprisals(subject: ReportedRun) -> bool:
    bits = subject.rows.filter(pl.col("k") > 0)["prompt_surprisal"]
    return 0 < bits.count() == len(bits)


def _compute_epsilon_by_surprisal(subject: ReportedRun) -> pl.DataFrame:
    # In hundredths of a bit, so that they can stand in for lengths.
    rows = subject.rows.select(
        "state_id",
        "status",
        k=(100 * pl.col("prompt_surprisal")).ceil().cast(pl.Int32, strict=False),
    )
    known = rows["k"].drop_nulls().unique().sort().to_numpy()
    places = np.linspace(0, len(known) - 1, _THRESHOLDS).round().astype(int)
    points = curve(rows, sorted({0, *known[places].tolist()}))
    return points.select((pl.col("k") / 100).alias("surprisal"), pl.exclude("k"))


def _draw_by_surprisal(numbers: pl.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    for index, name, points in split_runs(numbers):
        style, bits = {**series(index), "markevery": 6}, points["surprisal"]
        axes.step(bits, points["epsilon"], where="post", label=format_label(name), **style)
        band = {"color": style["color"], "alpha": 0.12, "linewidth": 0}
        axes.fill_between(bits, points["low"], points["high"], step="post", **band)
    axes.set(
        xlabel="the prompt's surprisal (bits)",
        ylabel=EPSILON.replace("(k)", ""),
        ylim=(-0.02, 1.02),
    )
    add_legend(axes)
    return figure
