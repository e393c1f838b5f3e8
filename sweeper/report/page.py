"""Writes a report: every figure with its numbers, the tables, and one page that holds it all."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from sweeper.core.errors import InputError
from sweeper.core.text import format_count, make_visible
from sweeper.report import (
    aggregates,
    breakdowns,
    comparison,
    compression,
    names,
    reasoning,
    study,
    summary,
    tables,
    transfer,
    universal,
)
from sweeper.report.charts import CHARTS, Chart
from sweeper.report.figures import draw_differences
from sweeper.report.methods import format_methods
from sweeper.report.output_folder import Files, replace_report
from sweeper.report.pair_table import make_table_data
from sweeper.report.section import (
    Download,
    Exhibit,
    Section,
    ShownExhibit,
    TextTable,
    save_download,
    save_exhibit,
)
from sweeper.report.style import draw_blank
from sweeper.report.wording.curves import tabulate_audit
from sweeper.results.run import RunResults
from sweeper.results.study import open_study
from sweeper.results.universal import open_sweep_around, open_universals, open_universals_inside

log = logging.getLogger(__name__)


_GAPS_SHOWN = 3
_WEB = Path(__file__).parent / "web"


def gather_inputs(
    locations: Sequence[str], lengths: Sequence[int] = ()
) -> tuple[list[RunResults], list[Section]]:
    """Open the folders, and return their runs and the sections that only some reports have.

    `lengths` are the k at which a study's runs are compared.
    """
    runs, sections, searches = [], [], []
    for location in locations:
        if opened := open_study(location):
            if locations[1:]:
                raise InputError(f"{location} is a study. Name it alone, or name runs inside it.")
            runs, sections = list(opened.runs.values()), [study.make_section(opened, lengths)]
        elif universals := open_universals(location):
            searches.append(universals)
        else:
            runs.append(RunResults(location))
    if lengths and not sections:
        raise InputError("--k chooses the lengths at which a study's runs are compared.")
    searches += filter(None, map(open_universals_inside, runs))
    for number, universals in enumerate(
        {search.location: search for search in searches}.values(), 1
    ):
        sweeps = [*filter(None, [open_sweep_around(universals)]), *runs]
        sections.append(
            universal.make_section(universals, sweeps, f"universal_{number}".removesuffix("_1"))
        )
    return runs, sections


def write_report(
    runs: Sequence[RunResults],
    out: str,
    decode: aggregates.Decoder | None = None,
    more: Sequence[Section] = (),
    by: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> str:
    """Write the report, and return where its page is. With `more` sections, it needs no runs.

    `by` names the columns of the export that split the curves, and `labels` the runs.
    """
    subjects = names.name_subjects(runs, decode, labels)
    if by and not subjects:
        raise InputError("--by splits the curve of a sweep, and this report has none.")
    sections = [
        *more,
        *compression.make_sections(subjects),
        *(breakdowns.make_column_section(subjects, column) for column in dict.fromkeys(by)),
        *transfer.make_sections(subjects),
        *reasoning.make_sections(subjects),
        *breakdowns.make_surprisal_sections(subjects),
    ]
    files: Files = {}
    shown = [
        (
            section,
            [save_exhibit(exhibit, files) for exhibit in section.exhibits],
            [_save_table(table, files) for table in section.tables],
        )
        for section in sections
    ]
    varied = [key for section in sections for key in section.varied]
    comparisons = comparison.pair_up_runs(subjects, is_study=bool(varied))
    # A study's own section says which of its differences are within the audits.
    warnings = comparison.list_differences(subjects, varied)
    warnings += [] if varied else comparison.list_within_audits(comparisons)
    curves = _add_curves(subjects, warnings, files) if subjects else {}
    files["table.md"] = tables.format_markdown(subjects, sections, warnings).encode()
    leading = next((parts for parts in shown if parts[0].leads), None)
    page = _load_template().render(
        steered=names.format_heading_models(subjects, sections),
        leading=leading,
        sections=[
            (replace(section, leads=False), *rest)
            for section, *rest in shown
            if not leading or section is not leading[0]
        ],
        **curves,
        **_add_paired_differences(subjects, comparisons, files),
    )
    files["index.html"] = page.encode(errors="replace")
    replace_report(files, out)
    return f"{out}/index.html"


def _save_table(table: TextTable, files: Files) -> tuple[TextTable, str, Download | None]:
    if not table.name:
        return table, "", None
    latex = tables.format_latex_grid(table.cells)
    return table, latex, save_download(f"{table.name}.tex", latex.encode(errors="replace"), files)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_WEB), autoescape=True, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals["source_of"] = lambda name: (_WEB / name).read_text(encoding="utf-8")
    environment.globals["count"] = format_count
    return environment.get_template("page.html")


def _add_curves(
    subjects: Sequence[aggregates.ReportedRun], warnings: Sequence[str], files: Files
) -> dict[str, Any]:
    """Add the figures and tables that every sweep has, and return them as the page takes them."""
    for line in warnings:
        log.warning("%s", make_visible(line, spaces=False))
    warnings = [*summary.list_all_cautions(subjects), *warnings]
    main_figure, *figures = (_add_chart(chart, subjects, files) for chart in CHARTS)
    tex = tables.format_latex(subjects, warnings)
    return {
        "runs": [
            {
                "title": s.title,
                "name": s.name,
                "headline": summary.make_headline(s),
                "goal": s.status["goal"],
                "meaning": summary.explain_run(s),
                "methods": format_methods(s),
                "audit": s.audit and tabulate_audit(s.audit),
                "manifest": json.dumps(s.run.manifest, indent=2),
            }
            for s in subjects
        ],
        "warnings": warnings,
        "table": tables.tabulate_curves(subjects, [subject.title for subject in subjects]),
        "latex": tex,
        "latex_file": save_download("table.tex", tex.encode(errors="replace"), files),
        "main_figure": main_figure,
        "figures": list(filter(None, figures)),
        "pairs": make_table_data(subjects),
    }


def _add_paired_differences(
    subjects: Sequence[aggregates.ReportedRun],
    comparisons: Sequence[comparison.Comparison],
    files: Files,
) -> dict[str, Any]:
    shown = None
    if paired := [compared for compared in comparisons if compared[2].points.height]:
        numbers = comparison.tabulate_differences(paired)
        first = aggregates.add_titles(numbers.filter(against=paired[0][1].name), subjects)
        caption = (
            f"Each run's ε less that of {paired[0][1].title}, on the pairs that they share, with "
            "95% intervals."
        )
        figure = draw_differences(first.with_columns(label="run"))
        shown = save_exhibit(Exhibit("paired_difference", numbers, figure, caption), files)
    gaps = [comparison.describe_widest_gap(*compared) for compared in comparisons[:_GAPS_SHOWN]]
    return {"paired": comparisons, "paired_figure": shown, "gaps": gaps}


def _add_chart(
    chart: Chart, subjects: Sequence[aggregates.ReportedRun], files: Files
) -> ShownExhibit | None:
    numbers = aggregates.stack_numbers(subjects, chart.numbers)
    if not chart.is_wanted(numbers):
        return None
    absent = [subject.title for subject in subjects if subject.name not in numbers["run"]]
    caption = chart.caption + (f" No data for {', '.join(absent)}." if absent else "")
    figure = (
        chart.draw(aggregates.add_titles(numbers, subjects))
        if numbers.height
        else draw_blank("No run has the data for this figure.")
    )
    return save_exhibit(Exhibit(chart.name, numbers, figure, caption), files)
