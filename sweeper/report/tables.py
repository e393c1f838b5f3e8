"""The curves as tables: for the page, in Markdown and in LaTeX."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sweeper.core.text import make_visible
from sweeper.report import aggregates
from sweeper.report.aggregates import ReportedRun
from sweeper.report.section import Cells, Section
from sweeper.report.summary import explain_run, format_share
from sweeper.report.wording.curves import thin_curve
from sweeper.results.curves import CurvePoint

_LATEX_COLUMNS = 4
_FONTS = {"footnotesize": 80, "scriptsize": 86}
"""How many digits fit in a line of LaTeX's default article."""
_WIDE = "%+<>±mwMW"
_SPELLED = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "ε": r"$\varepsilon$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "±": r"$\pm$",
    "␣": r"\textvisiblespace{}",
    "-": "-{}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
}
_AUDIT_NOTE = (
    r"An audited row estimates what more search would leave, from a sample of the pairs; its "
    r"interval is for that sampling."
)
_BREAKABLE = re.compile(r".{1,12}?(?:[/,=_\- ]|$)|.{12}", re.DOTALL)


def tabulate_curves(subjects: Sequence[aggregates.ReportedRun], headings: Sequence[str]) -> Cells:
    """Return a header, then a row for each k."""
    columns = [
        {point["k"]: _format_cell(subject, point) for point in subject.status["curve"]}
        for subject in subjects
    ]
    lengths = sorted(
        {
            point["k"]
            for subject in subjects
            for point in thin_curve(subject.status["curve"], subject.audit)
        }
    )
    cells = [[str(k), *(column.get(k, "") for column in columns)] for k in lengths]
    return [["k", *headings], *cells]


def _format_cell(subject: aggregates.ReportedRun, point: CurvePoint) -> str:
    form = "{epsilon:.4f} ({low:.4f}, {high:.4f})" if point["k"] in subject.lengths else "not tried"
    return form.format(**point)


def format_markdown(
    subjects: Sequence[ReportedRun], sections: Sequence[Section], warnings: Sequence[str]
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
    blocks += [f"Warning: {escape(line)}" for line in warnings]
    for section in [
        *sections,
        *(Section(subject.name, lines=explain_run(subject)) for subject in subjects),
    ]:
        listed = "\n".join(f"- {escape(line)}" for line in (*section.answer, *section.lines))
        blocks += [f"## {escape(section.title)}", listed]
        for table in section.tables:
            blocks += [*[escape(table.title)] * bool(table.title), format_grid(table.cells)]
    return "\n\n".join(blocks) + "\n"


def format_latex(subjects: Sequence[ReportedRun], warnings: Sequence[str]) -> str:
    """Write a paper's table: a row for each run, a few lengths, and the warnings under it.

    It is a bare tabular as wide as the text, which needs no package.
    """
    lengths = _choose_lengths(subjects)
    width = f"{0.64 / max(1, len(lengths)):.2f}"
    header = [
        "",
        r"\makebox[0.11\linewidth][r]{$n$}",
        *(rf"\makebox[{width}\linewidth]{{$\varepsilon({k})$}}" for k in lengths),
    ]
    goals = list(dict.fromkeys(subject.status["goal"] for subject in subjects))
    notes = [
        r"$\varepsilon(k)$ is the share of the $n$ pairs with no known prompt of at most $k$ tokens, "
        r"an upper bound. Under it is its 95\% interval, clustered by state."
        + ("" if goals[1:] else _escape_latex(f" A pair counts as reached when {goals[0]}.")),
        *[_AUDIT_NOTE] * any(subject.audit for subject in subjects),
        *[r"\emph{Warnings.} " + "\n".join(map(_allow_breaks, warnings))] * bool(warnings),
    ]
    across = rf"\multicolumn{{{len(header)}}}{{@{{}}p{{\linewidth}}@{{}}}}"
    columns = r"@{}p{0.24\linewidth}@{}r@{}" + "c@{}" * len(lengths)
    lines = [
        r"% Put it in a table environment; in two columns, in table*.",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\hline",
        " & ".join(header) + r" \\",
        r"\hline",
        *(
            " & ".join(cells) + r" \\[2pt]"
            for subject in subjects
            for cells in _format_latex_rows(subject, lengths)
        ),
        r"\hline",
        *(rf"{across}{{\footnotesize\sloppy {note}}} \\" for note in notes),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def format_latex_grid(cells: Cells) -> str:
    """Write any table of text as a bare tabular as wide as the text, which needs no package."""
    least, wanted = zip(*map(_measure_column, zip(*cells, strict=True)), strict=True)
    font, room = next((item for item in _FONTS.items() if sum(least) <= item[1]), ("tiny", 0))
    # Each column gets its longest word first, and then a share of what is left.
    spare = max(0, room - sum(least)) / sum(wanted)
    sizes = [word + spare * cell for word, cell in zip(least, wanted, strict=True)]
    columns = "".join(
        rf"p{{\dimexpr{0.99 * size / sum(sizes):.3f}\linewidth-3pt\relax}}@{{\hspace{{3pt}}}}"
        for size in sizes
    )
    header, *rows = (
        " & ".join(rf"\raggedright\{font} {_allow_breaks(cell)}" for cell in row)
        + r" \tabularnewline"
        for row in cells
    )
    lines = [
        rf"\begin{{tabular}}{{@{{}}{columns}}}",
        r"\hline",
        header,
        r"\hline",
        *rows,
        r"\hline",
    ]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _measure_column(column: Sequence[str]) -> tuple[float, int]:
    """Give the room that its longest word needs with the gap, in characters, and its longest cell."""
    parts = (part for cell in column for word in cell.split(" ") for part in _split_word(word))
    longest = max(len(part) + 0.7 * sum(map(part.count, _WIDE)) for part in parts)
    return longest + 1.5, min(40, 1 + max(map(len, column[1:]), default=0))


def _choose_lengths(subjects: Sequence[ReportedRun]) -> list[int]:
    tried = [set(subject.lengths) for subject in subjects if subject.lengths]
    if not tried:
        return []
    every = sorted(set.union(*tried))
    common = sorted(set.intersection(*tried)) or every
    middle = min(common, key=lambda k: abs(k - common[-1] ** 0.5))
    by_worth = [every[0], every[-1], common[-1], *common[1:2], middle, *common, *every]
    return sorted(list(dict.fromkeys(by_worth))[:_LATEX_COLUMNS])


def _format_latex_rows(subject: ReportedRun, lengths: Sequence[int]) -> Iterator[list[str]]:
    """Yield the run's row, and under it that of its audit."""

    def format_cells(curve: Sequence[Mapping[str, Any]], column: str) -> Iterator[str]:
        points = {point["k"]: point for point in curve if point["k"] in subject.lengths}
        return _format_latex_cells(points, column, lengths)

    title, pairs = rf"\raggedright {_allow_breaks(subject.title)}", f"{subject.rows.height:,}"
    yield [title, pairs, *format_cells(subject.status["curve"], "epsilon")]
    if audit := subject.audit:
        yield [r"\quad audited", f"{audit['sampled']:,}", *format_cells(audit["curve"], "audited")]


def _format_latex_cells(
    points: Mapping[int, Mapping[str, Any]], column: str, lengths: Sequence[int]
) -> Iterator[str]:
    for k in lengths:
        if k not in points:
            yield r"{\scriptsize not tried}" if points else ""
            continue
        epsilon, low, high = (
            _escape_latex(format_share(points[k][name], ".3f")) for name in (column, "low", "high")
        )
        both = rf"{epsilon}\\[-3pt]\scriptsize {low}--{high}"
        yield rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{both}\end{{tabular}}"


def _allow_breaks(text: str) -> str:
    """Escape text, and let TeX break its long words."""
    words = (map(_escape_latex, _split_word(word)) for word in text.split(" "))
    return " ".join(map(r"\allowbreak{}".join, words))


def _split_word(word: str) -> list[str]:
    # TeX would not break a path or a hash, and run it into the margin.
    return _BREAKABLE.findall(word) if len(word) > 14 else [word]


def _escape_latex(text: str) -> str:
    """Escape text for LaTeX, spelling as Python would whatever it has no glyph for."""
    plain = re.sub("[^ -~ε≥≤±␣]", lambda match: match[0].encode("unicode_escape").decode(), text)
    return "".join(_SPELLED.get(character, character) for character in plain)
