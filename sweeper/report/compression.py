"""The report's part on what a model knows by heart."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from matplotlib.figure import Figure

from sweeper.core.text import format_count, make_visible
from sweeper.report.aggregates import MOST_ROWS, ReportedRun, add_titles, stack_numbers
from sweeper.report.methods import format_methods
from sweeper.report.section import Exhibit, Section, TextTable
from sweeper.report.style import format_label, panels, series
from sweeper.report.wording.compression import format_compression
from sweeper.report.wording.prompts import explain_marks, offer_prompt
from sweeper.results.compression import judge_texts, measures_compression, read_controls
from sweeper.results.intervals import mean_interval

_TITLE = "What the model knows by heart"
_GROUPS = {True: "Known by heart", False: "Not known by heart", None: "Cannot tell"}
_METHOD = (
    "A text's compression ratio is its number of tokens over that of the shortest prompt found after "
    "which greedy decoding gives it. It is known by heart if that ratio is above 1. It counts as "
    "not known if prompts one token shorter than the text were tried and missed, though more "
    "search may find one. Controls are texts of random "
    "tokens, searched in the same way."
)


def make_sections(subjects: Sequence[ReportedRun]) -> Iterator[Section]:
    """Show which texts each run knows by heart, then each later run against the first."""
    runs = [run for run in subjects if measures_compression(run.run)]
    if not runs:
        return
    leads = len(runs) == len(subjects)
    if not (runs := [run for run in runs if run.rows.height]):
        yield Section(
            _TITLE, ["No text counts yet, so none is shown to be known by heart."], leads=leads
        )
        return
    ratios = stack_numbers(subjects, _read_ratios, only=runs)
    shown = add_titles(ratios, subjects)
    lines = [
        f"{subject.title}: {line}" if runs[1:] else line
        for subject in runs
        for line in format_compression(subject.run)
    ]
    caption = (
        "Each text's compression ratio. Above the line, a prompt is shorter than its text. "
        "Texts for which the run cannot tell are left out."
    )
    texts = shown.filter(kind="text")
    groups = {
        title: texts.filter(pl.col("compresses").eq_missing(verdict))
        for verdict, title in _GROUPS.items()
    }
    if (controls := shown.filter(kind="control")).height:
        groups["Controls of random tokens"] = controls
    tables = [_tabulate_texts(title, rows, bool(runs[1:])) for title, rows in groups.items()]
    counts = _count_verdicts(texts)
    yield Section(
        _TITLE,
        [_answer(row, bool(runs[1:])) for row in counts.rows()],
        lines + explain_marks([row for table in tables for row in table.cells]),
        [
            *tables,
            TextTable(
                [
                    ["run", "texts", *map(str.lower, _GROUPS.values())],
                    *([*map(str, row)] for row in counts.rows()),
                ],
                "In all",
                "compression",
            ),
        ],
        [Exhibit("compression", ratios, _draw_by_length(shown), caption)],
        methods=" ".join([_METHOD, *map(format_methods, runs[:1])]),
        leads=leads,
    )
    changes = [_compare_texts(ratios, runs[0], other) for other in runs[1:]]
    if changes := [frame for frame in changes if frame.height]:
        caption = "Each point is one text. Below the diagonal, it compresses less than at first."
        each = [add_titles(frame, subjects) for frame in changes]
        figure = Exhibit("compression_by_text", pl.concat(changes), _draw_comparison(each), caption)
        yield Section("Text by text", list(map(_format_change, each)), exhibits=[figure])


def _read_ratios(subject: ReportedRun) -> pl.DataFrame:
    parts = {"text": judge_texts(subject.run), "control": read_controls(subject.run)}
    verdict = ("tokens", "ratio", "compresses", "cannot_tell", "prompt_ids", "typeable")
    return pl.concat(
        rows.select("row", "y", "k", "prompt", pl.lit(kind).alias("kind"), *verdict)
        for kind, rows in parts.items()
        if rows is not None
    )


def _count_verdicts(texts: pl.DataFrame) -> pl.DataFrame:
    counts = (
        pl.col("compresses").eq_missing(verdict).sum().alias(title)
        for verdict, title in _GROUPS.items()
    )
    return texts.group_by("run", maintain_order=True).agg(pl.len(), *counts)


def _answer(counts: tuple[Any, ...], names_run: bool) -> str:
    run, texts, known, unknown, undecided = counts
    lead = f"{run}: " * names_run
    if undecided == texts:
        return f"{lead}The run cannot tell whether any of its texts is known by heart."
    if not known:
        verdict = (
            f"At this budget, none of {format_count(texts, 'text')} is shown to be known by heart."
        )
    else:
        verdict = (
            f"The model knows {'at least ' * (known < texts)}{known:,} of "
            f"{format_count(texts, 'text')} by heart."
        )
    rest = f" Not known: {unknown:,}. Cannot tell: {undecided:,}." * bool(undecided)
    return lead + verdict + rest


def _tabulate_texts(title: str, texts: pl.DataFrame, names_runs: bool) -> TextTable:
    best = texts.sort("ratio", descending=True, nulls_last=True, maintain_order=True)
    rows = [
        [
            text["run"],
            make_visible(text["y"], spaces=False),
            str(text["tokens"]),
            "not found" if text["k"] is None else str(text["k"]),
            text["cannot_tell"] or f"{text['ratio']:.2f}",
            offer_prompt(text),
        ]
        for text in best.head(MOST_ROWS).to_dicts()
    ]
    cells = [
        ["run", "text", "tokens", "k", "why" if title == _GROUPS[None] else "ratio", "prompt"],
        *rows,
    ]
    cut = f"; the first {MOST_ROWS:,} are here, and all are in the CSV" * (texts.height > MOST_ROWS)
    cells = cells if names_runs else [row[1:] for row in cells]
    return TextTable(cells, f"{title} ({texts.height:,}{cut})", is_prose=True)


def _draw_by_length(ratios: pl.DataFrame) -> Figure:
    runs = ratios.partition_by("run")
    figure, axes = panels(len(runs), share="xy")
    for panel, run in zip(axes, runs, strict=True):
        decided = run.drop_nulls("compresses")
        looks = {"text": series(run["place"][0]), "control": {"color": "0.5", "marker": "x"}}
        for kind, name in (("text", "texts"), ("control", "random tokens")):
            if (texts := decided.filter(kind=kind)).height:
                style = {**looks[kind], "linestyle": "", "alpha": 0.7}
                panel.plot(texts["tokens"], texts["ratio"], label=name, **style)
        panel.axhline(1, color="0.4", linewidth=0.8)
        panel.set(
            xlabel="tokens in the text",
            ylabel="compression ratio",
            ylim=(-0.05, _choose_axis_top(ratios["ratio"])),
        )
        panel.set_title(format_label(run["run"][0]), fontsize=10)
        if decided.height:
            panel.legend(frameon=False, fontsize=9)
    return figure


def _compare_texts(ratios: pl.DataFrame, first: ReportedRun, other: ReportedRun) -> pl.DataFrame:
    # Text that ends inside a character cannot be told from other such text.
    left, right = (
        ratios.filter(~pl.col("y").str.contains("\ufffd"), run=subject.name, kind="text")
        .select("y", "k", "ratio", "compresses", "tokens")
        .unique("y", keep="first", maintain_order=True)
        for subject in (first, other)
    )
    both = right.join(left, on="y", suffix="_at_first", maintain_order="left")
    # A ratio counts tokens, so those of two tokenizers are in different units.
    is_one_unit = first.manifest.tokenizer == other.manifest.tokenizer
    return both.select(
        pl.lit(other.name).alias("run"),
        pl.lit(first.name).alias("against"),
        pl.all(),
        change=pl.when(_can_both_tell() & is_one_unit).then(
            pl.col("ratio") - pl.col("ratio_at_first")
        ),
    )


def _can_both_tell() -> pl.Expr:
    return pl.col("compresses").is_not_null() & pl.col("compresses_at_first").is_not_null()


def _format_change(both: pl.DataFrame) -> str:
    runs, decided = f"From {both['against'][0]} to {both['run'][0]}", both.filter(_can_both_tell())
    if decided.is_empty():
        return f"{runs}, nothing is compared: for each shared text, one of the runs cannot tell."
    now, before = decided["compresses"], decided["compresses_at_first"]
    sentences = [
        f"{runs}, of the {format_count(decided.height, 'text')} for which both can tell, "
        f"the second alone compresses {(now & ~before).sum():,}, and the first alone "
        f"{(before & ~now).sum():,}."
    ]
    if decided["change"].count():
        # A ratio lies between 0 and its text's tokens.
        mean, low, high = mean_interval(decided["change"], decided["tokens"].to_numpy().max())
        sentences.append(
            f"Their mean ratio changes by {mean:+.2f} (95% interval {low:+.2f} to {high:+.2f})."
        )
    else:
        sentences.append("Their ratios are not compared, as the tokenizers differ.")
    if left_out := both.height - decided.height:
        sentences.append(f"Left out: {left_out:,} for which one of the runs cannot tell.")
    return " ".join(sentences)


def _draw_comparison(changes: Sequence[pl.DataFrame]) -> Figure:
    figure, axes = panels(len(changes), size=(4.5, 4.5), share="xy")
    every = pl.concat(changes)
    span = (-0.05, _choose_axis_top(pl.concat([every["ratio"], every["ratio_at_first"]])))
    for panel, both in zip(axes, changes, strict=True):
        panel.plot(span, span, color="0.4", linewidth=0.8)
        decided, style = (
            both.filter(_can_both_tell()),
            {**series(both["place"][0]), "linestyle": "", "alpha": 0.7},
        )
        panel.plot(decided["ratio_at_first"], decided["ratio"], **style)
        panel.set(xlim=span, ylim=span, xlabel=f"ratio in {format_label(both['against'][0])}")
        panel.set_ylabel(f"ratio in {format_label(both['run'][0])}")
    return figure


def _choose_axis_top(ratios: pl.Series) -> float:
    return 1.1 * max(1.0, float(ratios.fill_null(0).to_numpy().max()))
