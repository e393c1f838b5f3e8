"""The whole curve as a table, and the report in Markdown."""

import re
from collections.abc import Sequence
from typing import Any

from sweeper.core.text import make_visible
from sweeper.report import aggregates
from sweeper.report.differences import list_differences
from sweeper.report.section import Cells, Section
from sweeper.report.summary import explain_run
from sweeper.report.wording import thin_curve


def tabulate_curves(subjects: Sequence[aggregates.ReportedRun], headings: Sequence[str]) -> Cells:
    """Return a header, then a row for each k."""
    columns = [
        {point["k"]: _format_cell(subject, point) for point in subject.status["curve"]}
        for subject in subjects
    ]
    lengths = sorted(
        {point["k"] for subject in subjects for point in thin_curve(subject.status["curve"])}
    )
    cells = [[str(k), *(column.get(k, "") for column in columns)] for k in lengths]
    return [["k", *headings], *cells]


def _format_cell(subject: aggregates.ReportedRun, point: dict[str, Any]) -> str:
    form = "{epsilon:.4f} ({low:.4f}, {high:.4f})" if point["k"] in subject.lengths else "not tried"
    return form.format(**point)


def format_markdown(
    subjects: Sequence[aggregates.ReportedRun], sections: Sequence[Section] = ()
) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", make_visible(text, spaces=False))

    def format_grid(cells: Cells) -> str:
        header, *body = (f"| {' | '.join(map(escape, row))} |" for row in cells)
        return "\n".join([header, "|" + " ---: |" * len(cells[0]), *body])

    names = [subject.name for subject in subjects]
    blocks = (
        ["ε(k), with its 95% interval.", format_grid(tabulate_curves(subjects, names))]
        if subjects
        else []
    )
    blocks += [f"Warning: {escape(line)}" for line in list_differences(subjects)]
    for section in [
        *sections,
        *(Section(subject.name, explain_run(subject)) for subject in subjects),
    ]:
        listed = "\n".join(f"- {escape(line)}" for line in section.lines)
        blocks += [f"## {escape(section.title)}", listed, *map(format_grid, section.tables)]
    return "\n\n".join(blocks) + "\n"
