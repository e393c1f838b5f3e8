"""Writes a report: every figure with its numbers, the tables, and one page that holds it all."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import polars as pl

from sweeper.core.text import visible
from sweeper.report import aggregates, compression, downloads, names, summary, tables
from sweeper.report.differences import differences
from sweeper.report.figures import CHARTS, Chart
from sweeper.report.latex import latex
from sweeper.report.methods import methods
from sweeper.report.output_folder import Files, replace_report
from sweeper.report.pair_table import table_data
from sweeper.report.paired_diff import paired_difference
from sweeper.report.section import Exhibit, Section
from sweeper.report.style import blank
from sweeper.report.wording import audit_table
from sweeper.results.run import RunResults

log = logging.getLogger(__name__)

_WEB = Path(__file__).parent / "web"


def write_report(
    runs: Sequence[RunResults],
    out: str,
    decode: aggregates.Decoder | None = None,
    more: Sequence[Section] = (),
) -> str:
    """Returns where the page is. With `more` sections, there need be no runs."""
    subjects = names.named(runs, decode)
    sections = [*more, *compression.sections(subjects)]
    files: Files = {}
    shown = [
        (section, [downloads.save_exhibit(exhibit, files) for exhibit in section.exhibits])
        for section in sections
    ]
    curves = _add_curves(subjects, files) if subjects else {}
    files["table.md"] = tables.markdown(subjects, sections).encode()
    page = _template().render(steered=names.steered(subjects, sections), sections=shown, **curves)
    files["index.html"] = page.encode(errors="replace")
    replace_report(files, out)
    return f"{out}/index.html"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_WEB), autoescape=True, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals["source_of"] = lambda name: (_WEB / name).read_text(encoding="utf-8")
    return environment.get_template("page.html")


def _add_curves(subjects: Sequence[aggregates.Subject], files: Files) -> dict[str, Any]:
    """What every sweep has. Returns it as the page takes it."""
    warnings = differences(subjects)
    for line in warnings:
        log.warning("%s", visible(line, spaces=False))
    warnings = [*summary.cautions_of_all(subjects), *warnings]
    main_figure, *figures = (_add_chart(chart, subjects, files) for chart in CHARTS)
    tex = latex(subjects, warnings)
    return {
        "runs": [
            {
                "title": s.title,
                "name": s.name,
                "headline": summary.headline(s),
                "goal": s.status["goal"],
                "meaning": summary.meaning(s),
                "methods": methods(s),
                "audit": s.audit and audit_table(s.audit),
                "manifest": json.dumps(s.run.manifest, indent=2),
            }
            for s in subjects
        ],
        "warnings": warnings,
        "table": tables.table(subjects, [subject.title for subject in subjects]),
        "latex": tex,
        "latex_file": downloads.save("table.tex", tex.encode(errors="replace"), files),
        "main_figure": main_figure,
        "figures": list(filter(None, figures)),
        "pairs": table_data(subjects),
        **_add_paired_differences(subjects, files),
    }


def _add_paired_differences(subjects: Sequence[aggregates.Subject], files: Files) -> dict[str, Any]:
    paired = [(other, paired_difference(subjects[0], other)) for other in subjects[1:]]
    against = pl.lit(subjects[0].name).alias("against")
    frames = [
        one.points.select(pl.lit(other.name).alias("run"), against, pl.all())
        for other, one in paired
        if one.pairs
    ]
    file = downloads.save_numbers("paired_difference", pl.concat(frames), files) if frames else None
    return {"paired": [(other.title, one) for other, one in paired], "paired_file": file}


def _add_chart(
    chart: Chart, subjects: Sequence[aggregates.Subject], files: Files
) -> downloads.Shown | None:
    numbers = aggregates.stacked(subjects, chart.numbers)
    if not chart.is_wanted(numbers):
        return None
    absent = [subject.title for subject in subjects if subject.name not in numbers["run"]]
    caption = chart.caption + (f" No data for {', '.join(absent)}." if absent else "")
    figure = (
        chart.draw(aggregates.titled(numbers, subjects))
        if numbers.height
        else blank("No run has the data for this figure.")
    )
    return downloads.save_exhibit(Exhibit(chart.name, numbers, figure, caption), files)
