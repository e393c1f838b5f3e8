"""Writes a report: every figure with its numbers, the tables, and one page that holds it all."""

import base64
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.text import visible
from sweeper.report import compression, summary, sums
from sweeper.report.figures import CHARTS, Chart
from sweeper.report.pairing import paired_difference
from sweeper.report.section import Exhibit, Section
from sweeper.report.style import blank, render
from sweeper.results.audit import audit_table
from sweeper.results.export import write_file, write_table
from sweeper.results.run import Run
from sweeper.store.folder import open_folder

log = logging.getLogger(__name__)

_WITNESSES_SHOWN = 20_000
_OPTIONAL = re.compile(
    r"(paired_difference|audit|epsilon_by_(target_length|bits)|compression(_by_text)?"
    r"|universal(_\d+)?|study(_over_seeds|_by_\w+)?)\.(csv|png|pdf)"
)


def write_report(
    runs: Sequence[Run], out: str, decode: sums.Decoder | None = None, more: Sequence[Section] = ()
) -> str:
    """Returns where the page is. With `more` sections, there need be no runs."""
    subjects = [
        sums.Subject(name, run, decode) for name, run in zip(_names(runs), runs, strict=True)
    ]
    sections = [*more, *compression.sections(subjects)]
    with suppress(OSError):  # an earlier report's must not pass for this one's
        for name in filter(_OPTIONAL.fullmatch, (folder := open_folder(out)).names()):
            folder.delete(name)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.filters["visible"] = visible
    shown = [(own, [_write_exhibit(one, out) for one in own.exhibits]) for own in sections]
    curves = _write_curves(subjects, out) if subjects else {}
    write_file(f"{out}/table.md", summary.markdown(subjects, sections).encode())
    page = environment.get_template("page.html").render(sections=shown, **curves)
    write_file(f"{out}/index.html", page.encode(errors="replace"))
    return f"{out}/index.html"


def _write_curves(subjects: Sequence[sums.Subject], out: str) -> dict[str, Any]:
    """What every sweep has. Returns it as the page takes it."""
    warnings = summary.warnings(subjects)
    for line in warnings:
        log.warning("%s", line)
    figures = [shown for chart in CHARTS if (shown := _write_chart(chart, subjects, out))]
    differences = [(other.name, paired_difference(subjects[0], other)) for other in subjects[1:]]
    against = pl.lit(subjects[0].name).alias("against")
    if frames := [
        one.points.select(pl.lit(name).alias("run"), against, pl.all())
        for name, one in differences
        if one.pairs
    ]:
        write_table(pl.concat(frames), f"{out}/paired_difference.csv")
    write_file(f"{out}/table.tex", summary.latex(subjects).encode())
    columns = ("row", "k", "prompt", "prompt_ids", "x0", "y", "y_any", "said", "spells_target")
    witnesses = sums.stacked(subjects, lambda s: s.results.filter(pl.col("k") > 0).select(columns))
    each = _WITNESSES_SHOWN // len(subjects)
    return {
        "runs": [
            {
                "name": s.name,
                "meaning": summary.meaning(s),
                "audit": s.audit and audit_table(s.audit),
                "manifest": json.dumps(s.run.manifest, indent=2),
            }
            for s in subjects
        ],
        "warnings": warnings,
        "table": summary.table(subjects),
        "differences": differences,
        "figures": figures,
        "witnesses": witnesses.filter(pl.int_range(pl.len()).over("run") < each).to_dicts(),
        "witness_count": witnesses.height,
    }


def _names(runs: Sequence[Run]) -> list[str]:
    names = [Path(run.location).resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [run.location for run in runs]
    if len(set(names)) < len(names):
        raise InputError("The same run is named twice.")
    return names


def _write_chart(chart: Chart, subjects: Sequence[sums.Subject], out: str) -> dict[str, Any] | None:
    numbers = sums.stacked(subjects, chart.numbers)
    if not chart.is_wanted(numbers):
        return None
    absent = [subject.name for subject in subjects if subject.name not in numbers["run"]]
    caption = chart.caption + (f" No data for {', '.join(absent)}." if absent else "")
    figure = (
        chart.draw(numbers) if numbers.height else blank("No run has the data for this figure.")
    )
    return _write_exhibit(Exhibit(chart.name, numbers, figure, caption), out)


def _write_exhibit(exhibit: Exhibit, out: str) -> dict[str, Any] | None:
    write_table(exhibit.numbers, f"{out}/{exhibit.name}.csv")
    if (figure := exhibit.figure) is None:
        return None
    png = render(figure, "png")
    write_file(f"{out}/{exhibit.name}.png", png)
    write_file(f"{out}/{exhibit.name}.pdf", render(figure, "pdf"))
    return {
        "caption": exhibit.caption,
        "png": base64.b64encode(png).decode() if exhibit.numbers.height else None,
        "wide": figure.get_figwidth() > 8,
    }
