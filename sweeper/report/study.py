"""The report's part on a study: its answer, its tables and its notes."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.privacy import redact, redact_error
from sweeper.core.text import format_count, make_visible
from sweeper.report import ranking
from sweeper.report.methods import name_product
from sweeper.report.section import Cells, Exhibit, Section, TextTable
from sweeper.report.study_figure import plot_by_key
from sweeper.report.study_measures import (
    average_over_seeds,
    keep_shared_seeds,
    list_measures,
    summarise_runs,
)
from sweeper.results.paired import ComparedRun
from sweeper.results.study import Study

_USUAL_LENGTHS = (1, 2, 4)
_OVER_SEEDS = (
    "Over seeds, a cell has the mean, ± the standard deviation if the seeds differ, and in brackets "
    "the 95% interval of reach over the pairs of all the seeds."
)
_AUDITED = (
    "The audited mean k is what an audit of a few pairs expects of more search. Its range adds up "
    "the audit's 95% intervals at each k. It speaks of the audit's effort alone: a far larger budget "
    "can close a gap that is beyond the audits."
)
_NOTES = (
    "Reach is the share of pairs with a known prompt of at most k tokens.",
    "Bits are k times log2 of the number of tokens that a prompt may hold, so that tokenizers of "
    "different sizes can be compared.",
)


def make_section(study: Study, lengths: Sequence[int] = ()) -> Section:
    """Make the report's part on a study. `lengths` are the k at which reach is shown."""
    problems = [
        f"{redact(member.name)}: {redact_error(study.find_error(member) or 'not started yet.')}"
        for member in study.members
        if study.find_error(member) or member.name not in study.runs
    ]
    if not study.runs:
        return Section("The study", ["No run has started yet."], problems, leads=True)
    longest = [max(run.stored.manifest.lengths) for run in study.runs.values()]
    if lengths and max(lengths) > max(longest):
        raise InputError(f"--k {max(lengths)} is too long: no run tried more than {max(longest)}.")
    lengths = sorted({*lengths} or {min(k, *longest) for k in (*_USUAL_LENGTHS, *longest)})
    runs = summarise_runs(study, lengths, min(longest))
    others = [key for key in study.varied if key != "seed"]
    tables = [TextTable(_tabulate_runs(runs, study.varied, lengths), "Each run", "study")]
    exhibits = [Exhibit("study", runs.drop("folder"))]
    notes = [
        *_NOTES,
        f"In mean k, a pair with no prompt of at most {format_count(min(longest), 'token')}, "
        "the most that every run "
        f"allows, counts as {min(longest) + 1}.",
    ]
    if (audited := runs.drop_nulls("mean_k_audited")).height:
        tables.append(TextTable(_tabulate_audits(audited, study.varied), "Audits", "study_audits"))
        notes.append(_AUDITED)
    # An unfinished run has fewer pairs, and would blur what was varied.
    compared = finished = runs.filter("finished")
    if left := runs.height - finished.height:
        problems.append(
            f"No mean, plot or comparison counts {format_count(left, 'unfinished run')}."
        )
    if "seed" in study.varied:
        compared = keep_shared_seeds(finished, others)
        if unmatched := finished.join(compared, on="folder", how="anti")["seed"].to_list():
            problems.append(
                f"The means and plots leave out seed {', '.join(sorted(set(unmatched)))}, which not "
                "every setting has finished: they would be over different pairs."
            )
        if compared.height:
            spread = average_over_seeds(study, compared, others, lengths)
            tables.append(
                TextTable(
                    _tabulate_spread(spread, others, lengths), "Over seeds", "study_over_seeds"
                )
            )
            exhibits.append(Exhibit("study_over_seeds", spread))
            notes.append(_OVER_SEEDS)
    if compared.height:
        exhibits += [
            plot_by_key(study, compared.drop("folder"), key, lengths) for key in others or ["seed"]
        ]
    answer, settings = (
        ["Fewer than two settings are finished, so there is no order yet."],
        _group_runs(study, compared),
    )
    if len(settings) > 1:
        order = ranking.Ranking(settings, min(longest))
        means, comparisons = order.measure()
        answer = ranking.format_answer(means, comparisons)
        tables.insert(
            0,
            TextTable(
                ranking.tabulate_comparisons(comparisons), "Each two settings", "study_comparisons"
            ),
        )
        exhibits = [order.make_exhibit(), Exhibit("study_comparisons", comparisons), *exhibits]
    answer += ["Some runs are missing from this: see the notes under the tables."] * bool(problems)
    product = name_product(next(iter(study.runs.values())).stored.manifest)
    methods = (
        f"With {product}, we made {format_count(len(study.members), 'run')}, one for each combination "
        f"of {' and '.join(study.varied)}. {notes[2]} {ranking.METHOD}"
    )
    lines = [*problems, *notes]
    return Section(
        "The study",
        answer,
        lines,
        tables,
        exhibits,
        methods=methods,
        leads=True,
        varied=study.varied,
    )


def _group_runs(study: Study, runs: pl.DataFrame) -> dict[str, list[ComparedRun]]:
    """Group the runs that differ only in their seed, unless nothing else is varied."""
    keys, settings = (
        [key for key in study.varied if key != "seed"] or ["seed"],
        dict[str, list[ComparedRun]](),
    )
    for row in runs.filter(pl.col("pair_count") > 0).to_dicts():
        name = ", ".join(row[key] if key == "model" else f"{key} = {row[key]}" for key in keys)
        settings.setdefault(make_visible(name, spaces=False), []).append(
            ComparedRun(study.runs[row["folder"]])
        )
    return settings


def _format_cell(value: Any, form: str) -> str:
    return "" if value is None else make_visible(format(value, form), spaces=False)


def _tabulate_runs(runs: pl.DataFrame, varied: Sequence[str], lengths: Sequence[int]) -> Cells:
    columns = {
        **{key: (key, "") for key in varied},
        "pair_count": ("pairs", ","),
        **list_measures(lengths),
        "spells_target": ("spell the target", ".0%"),
        "model_tokens": ("model tokens", ","),
    }
    rows = [
        [_format_cell(row[name], form) for name, (_, form) in columns.items()]
        for row in runs.to_dicts()
    ]
    return [[heading for heading, _ in columns.values()], *rows]


def _tabulate_audits(runs: pl.DataFrame, varied: Sequence[str]) -> Cells:
    estimate = "{mean_k_audited:.2f} ({mean_k_audited_low:.2f} to {mean_k_audited_high:.2f})"
    rows = [
        [
            *(_format_cell(row[key], "") for key in varied),
            *(f"{row['mean_k']:.2f}", f"{row['pairs_audited']:,}", estimate.format(**row)),
        ]
        for row in runs.to_dicts()
    ]
    return [[*varied, "mean k", "pairs audited", "audited mean k"], *rows]


def _tabulate_spread(spread: pl.DataFrame, others: Sequence[str], lengths: Sequence[int]) -> Cells:
    def cells(row: dict[str, Any]) -> Iterator[str]:
        yield from (_format_cell(row[key], "") for key in (*others, "seeds"))
        for name, (_, form) in list_measures(lengths).items():
            mean, deviation, low, high = (
                _format_cell(row.get(name + end), form) for end in ("", "_sd", "_low", "_high")
            )
            # A deviation of nothing would read as certainty.
            is_shown = deviation not in ("", _format_cell(0, form))
            yield mean + f" ± {deviation}" * is_shown + f" ({low} to {high})" * bool(low)

    headings = [heading for heading, _ in list_measures(lengths).values()]
    header = [*others, "seeds", *headings]
    return [header, *(list(cells(row)) for row in spread.to_dicts())]
