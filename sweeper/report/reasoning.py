"""The report's part on how witnesses change what a model writes before its answer."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sweeper.core.text import format_count, make_visible
from sweeper.report.aggregates import MOST_ROWS, ReportedRun, add_titles, stack_numbers
from sweeper.report.figures import add_legend, split_runs
from sweeper.report.section import Exhibit, Section, TextTable
from sweeper.report.style import format_label, panels, series
from sweeper.report.wording.prompts import offer_prompt

_EXAMPLES = 5
_IS_CHANGED = pl.col("reasoning") != pl.col("base_reasoning")
_METHOD = (
    "For each witness of at least one token, we compared the model's greedy reasoning under it with "
    f"that under no prompt, word by word. Only the first {MOST_ROWS:,} pairs of a run count."
)


def make_sections(subjects: Sequence[ReportedRun]) -> Iterator[Section]:
    if not (runs := [subject for subject in subjects if _select_witnesses(subject).height]):
        return
    answer, examples, counts = [], [], [["run", "witnesses", "change the reasoning"]]
    for subject in runs:
        rows, lead = _select_witnesses(subject), f"{subject.title}: " * bool(subjects[1:])
        changed, witnesses = rows.filter(_IS_CHANGED).height, format_count(rows.height, "witness")
        answer.append(f"{lead}The reasoning changes under {changed:,} of {witnesses}.")
        counts.append([subject.title, f"{rows.height:,}", f"{changed:,}"])
        examples.append(_tabulate_examples(rows, f"{lead}The first few"))
    numbers = stack_numbers(subjects, _measure_departures, only=runs)
    figure = _draw_departures(add_titles(numbers, subjects))
    caption = "The share of witnesses under which the reasoning has changed within so many words."
    yield Section(
        "How the prompts change the reasoning",
        answer,
        ["Each pair in the table of pairs has its own two reasonings, side by side."],
        [TextTable(counts, name="reasoning"), *examples],
        [Exhibit("reasoning", numbers, figure, caption)],
        methods=_METHOD,
    )


def _select_witnesses(subject: ReportedRun) -> pl.DataFrame:
    reasons = bool((reasoning := subject.manifest.reasoning) and reasoning.tokens)
    is_compared = pl.col("base_reasoning").is_not_null() & pl.col("reasoning").is_not_null()
    return subject.first_results.filter(pl.col("k") > 0, is_compared & reasons)


def _tabulate_examples(rows: pl.DataFrame, title: str) -> TextTable:
    cells = [["state", "prompt", "with no prompt", "with the prompt"]]
    for row in rows.head(_EXAMPLES).to_dicts():
        replies = (f"{row[f'{s}reasoning']} → {row[f'{s}said'] or ''}" for s in ("base_", ""))
        state, *shown = (make_visible(text, spaces=False) for text in (row["x0"] or "", *replies))
        cells.append([state, offer_prompt(row), *shown])
    return TextTable(cells, title, is_prose=True)


def _measure_departures(subject: ReportedRun) -> pl.DataFrame:
    rows = _select_witnesses(subject)
    texts = rows.filter(_IS_CHANGED)["reasoning", "base_reasoning"].rows()
    first_changes = [_count_shared_words(*couple) + 1 for couple in texts]
    longest = max(len(text.split()) for text in rows["base_reasoning"])
    counts = range(longest + 2)
    shares = [sum(place <= words for place in first_changes) / rows.height for words in counts]
    return pl.DataFrame({"words": counts, "changed": shares})


def _count_shared_words(text: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, text.split(), other.split())))


def _draw_departures(numbers: pl.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    for index, name, points in split_runs(numbers):
        style = {**series(index), "markevery": max(1, points.height // 10), "where": "post"}
        axes.step(points["words"], points["changed"], label=format_label(name), **style)
    axes.set(xlabel="words of reasoning", ylabel="witnesses that change it", ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(axes)
    return figure
