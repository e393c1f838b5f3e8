"""The whole curve as a table, and the report in Markdown."""

import re
from collections.abc import Sequence
from typing import Any

from sweeper.core.text import visible
from sweeper.report import aggregates
from sweeper.report.differences import differences
from sweeper.report.section import Cells, Section
from sweeper.report.summary import meaning
from sweeper.report.wording import telling


def table(subjects: Sequence[aggregates.Subject], headings: Sequence[str]) -> Cells:
    """A header, then a row for each k."""
    columns = [
        {point["k"]: _cell(subject, point) for point in subject.status["curve"]}
        for subject in subjects
    ]
    lengths = sorted({point["k"] for one in subjects for point in telling(one.status["curve"])})
    cells = [[str(k), *(own.get(k, "") for own in columns)] for k in lengths]
    return [["k", *headings], *cells]


def _cell(subject: aggregates.Subject, point: dict[str, Any]) -> str:
    form = "{epsilon:.4f} ({low:.4f}, {high:.4f})" if point["k"] in subject.lengths else "not tried"
    return form.format(**point)


def markdown(subjects: Sequence[aggregates.Subject], sections: Sequence[Section] = ()) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", visible(text, spaces=False))

    def grid(cells: Cells) -> str:
        header, *body = (f"| {' | '.join(map(escaped, row))} |" for row in cells)
        return "\n".join([header, "|" + " ---: |" * len(cells[0]), *body])

    names = [subject.name for subject in subjects]
    blocks = ["ε(k), with its 95% interval.", grid(table(subjects, names))] if subjects else []
    blocks += [f"Warning: {escaped(line)}" for line in differences(subjects)]
    for own in [*sections, *(Section(one.name, meaning(one)) for one in subjects)]:
        listed = "\n".join(f"- {escaped(line)}" for line in own.lines)
        blocks += [f"## {escaped(own.title)}", listed, *map(grid, own.tables)]
    return "\n\n".join(blocks) + "\n"
