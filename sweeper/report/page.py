"""Writes a report: every figure with its numbers, the tables, and one page that holds it all."""

import base64
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.text import visible
from sweeper.report import summary, sums
from sweeper.report.figures import CHARTS, Chart
from sweeper.report.style import blank, render
from sweeper.results.audit import audit_table
from sweeper.results.export import write_file, write_table
from sweeper.results.run import Run
from sweeper.store.folder import open_folder

log = logging.getLogger(__name__)

_WITNESSES_SHOWN = 20_000
_OPTIONAL = (
    "paired_difference.csv",
    *(
        f"{name}.{end}"
        for name in ("audit", "epsilon_by_target_length")
        for end in ("csv", "png", "pdf")
    ),
)


def write_report(runs: Sequence[Run], out: str, decode: sums.Decoder | None = None) -> str:
    """Returns where the page is."""
    subjects = [
        sums.Subject(name, run, decode) for name, run in zip(_names(runs), runs, strict=True)
    ]
    warnings = summary.warnings(subjects)
    for line in warnings:
        log.warning("%s", line)
    for name in _OPTIONAL:  # an earlier report's must not pass for this one's
        with suppress(OSError):
            open_folder(out).delete(name)
    figures = [shown for chart in CHARTS if (shown := _write_chart(chart, subjects, out))]
    differences = [
        (other.name, frame)
        for other in subjects[1:]
        if (frame := sums.paired_difference(subjects[0], other)).height
    ]
    if differences:
        against = pl.lit(subjects[0].name)
        frames = [
            f.select(pl.lit(name).alias("run"), against.alias("against"), pl.all())
            for name, f in differences
        ]
        write_table(pl.concat(frames), f"{out}/paired_difference.csv")
    write_file(f"{out}/table.md", summary.markdown(subjects).encode())
    write_file(f"{out}/table.tex", summary.latex(subjects).encode())

    columns = ("row", "k", "prompt", "prompt_ids", "x0", "y", "y_any", "said", "spells_target")
    witnesses = sums.stacked(subjects, lambda s: s.results.filter(pl.col("k") > 0).select(columns))
    each = _WITNESSES_SHOWN // len(subjects)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.filters["visible"] = visible
    page = environment.get_template("page.html").render(
        runs=[
            {
                "name": s.name,
                "meaning": summary.meaning(s),
                "audit": s.audit and audit_table(s.audit),
                "manifest": json.dumps(s.run.manifest, indent=2),
            }
            for s in subjects
        ],
        warnings=warnings,
        table=summary.table(subjects),
        differences=[(name, frame.to_dicts()) for name, frame in differences],
        figures=figures,
        witnesses=witnesses.filter(pl.int_range(pl.len()).over("run") < each).to_dicts(),
        witness_count=witnesses.height,
    )
    write_file(f"{out}/index.html", page.encode(errors="replace"))
    return f"{out}/index.html"


def _names(runs: Sequence[Run]) -> list[str]:
    names = [Path(run.location).resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [run.location for run in runs]
    if len(set(names)) < len(names):
        raise InputError("The same run is named twice.")
    return names


def _write_chart(chart: Chart, subjects: Sequence[sums.Subject], out: str) -> dict[str, Any] | None:
    numbers = sums.stacked(subjects, chart.numbers)
    if chart.name == "epsilon_by_target_length" and set(numbers["length"]) <= {"1"}:
        return None
    if chart.name == "audit" and numbers.is_empty():
        return None
    absent = [subject.name for subject in subjects if subject.name not in numbers["run"]]
    write_table(numbers, f"{out}/{chart.name}.csv")
    figure = (
        chart.draw(numbers) if numbers.height else blank("No run has the data for this figure.")
    )
    png = render(figure, "png")
    write_file(f"{out}/{chart.name}.png", png)
    write_file(f"{out}/{chart.name}.pdf", render(figure, "pdf"))
    return {
        "caption": chart.caption + (f" No data for {', '.join(absent)}." if absent else ""),
        "png": base64.b64encode(png).decode() if numbers.height else None,
        "wide": figure.get_figwidth() > 8,
    }
