"""Reads CSV and TSV files, and refuses rows whose quotes or spaces are ambiguous.

The parser is the standard library's, in strict mode. `polars.read_csv` silently drops the quote
marks of dialogue such as `"Stop," he said, "now"`, and fails with no line number on `12" long`.
"""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.core.files import kind_of
from sweeper.pairs.header import HEADER_WITHIN, Header, Places, Rows, padding_problem, row_error

MAX_ROW_CHARACTERS = 1 << 20
# A row may stop short of these.
_OPTIONAL = ("system", "messages", "y_any", "y_any_ids", "y_weights", "source")
_NUMBER = re.compile(r"\s*(?:[-+]?\d[\d.]*(?:e[-+]?\d+)?|true|false)\s*", re.IGNORECASE)
_SPACED_QUOTE = "there is a space before the quotes of a cell; remove the spaces after each {!r}"
_JOINED = (
    "a quote joins {} lines that each look like a row. If it is part of the text, put its cell in "
    "quotes and double it; if they are one row, quote every cell, or save the file as JSON Lines"
)
_CARRIAGE_RETURN = "\ud800"  # stands in for a bare one; no decoded text holds a lone surrogate


def lines_of(path: Path, text: str) -> Iterator[str]:
    for number, line in enumerate(re.finditer(r"[^\n]*\n|[^\n]+", text), 1):
        if line.end() - line.start() > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
            )
        yield line[0]


def delimited_rows(text: str, header: Header) -> Rows:
    lines = lines_of(header.path, re.sub("\r(?!\n)", _CARRIAGE_RETURN, text))
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first: list[str] = []
    # A header of one column shows no delimiter, and the first of these is taken.
    marks = ",\t;|" if kind_of(header.path) == ".csv" else "\t,;|"
    for number, line in enumerate(islice(lines, HEADER_WITHIN), 1):
        splits = {mark: next(csv.reader([line], delimiter=mark), []) for mark in marks}
        first = first or max(splits.values(), key=len)
        mark = max(splits, key=lambda mark: len(header.match(splits[mark])))
        if len(header.match(splits[mark])) >= header.needed:
            quotes_text = all(cell.startswith('"') for cell in _as_written([line], mark) if cell)
            return _rows(header, lines, mark, number, splits[mark], quotes_text)
        for mark in marks:
            unpadded = next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
            if len(header.match(unpadded)) >= header.needed:
                raise InputError(f"{header.path}, line {number}: {_SPACED_QUOTE.format(mark)}.")
    raise header.absent(first)


def _rows(
    header: Header, lines: Iterator[str], mark: str, above: int, names: list[str], quotes_text: bool
) -> Rows:
    """Read the rows below a header. `quotes_text` says that all the header's cells are quoted."""
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    path, places, width = header.path, header.adopt(names), _width(names)
    row, line = 0, above + 1
    try:
        for cells in csv.reader(remembered(), delimiter=mark, strict=True):
            if raw[0].startswith("\ufeff"):  # it hid a quote from the reader
                cells[0] = "\ufeff" + cells[0][1:].strip('"')
            if not any(cells) or (len(cells) == 1 and not cells[0].strip()):
                pass
            elif header.repeats(cells, names):
                places, width, names = header.adopt(cells), _width(cells), cells
            else:
                if mark == "|" and not row and (_is_a_rule(raw[0]) or not (names[0] or names[-1])):
                    problem = (
                        "this is a Markdown table, whose padding hides a target's leading space"
                    )
                    raise row_error(path, row, line, f"{problem}; save it as CSV")
                if problem := _misfit(raw, cells, names, places, mark):
                    raise row_error(path, row, line, problem)
                is_plain = quotes_text and len(raw) > 1 and _has_all_text_quoted(raw, mark)
                if not is_plain and (problem := _stray_quote(raw, cells, places, mark, width)):
                    raise row_error(path, row, line, problem)
                cells += [""] * (width - len(cells))
                if raw[-1].endswith("\r\n"):  # then it is no part of a cell's text either
                    cells = [cell.replace("\r\n", "\n") for cell in cells]
                yield line, {name: _unescaped(cells[place]) for name, place in places.items()}
                row += 1
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        raise row_error(path, row, line, f"its quotes do not pair up ({error})") from None


def _width(names: list[str]) -> int:
    return max(place for place, name in enumerate(names) if name.strip()) + 1


def _is_a_rule(line: str) -> bool:
    return bool(re.fullmatch(r"[\s|:+]*[-=]{2}[\s|:+=-]*", line))


def _misfit(raw: list[str], cells: list[str], names: list[str], places: Places, mark: str) -> str:
    """Say why the cells that were read from the lines `raw` do not fit the header, if so."""
    if any(name != name.strip() for name in names):
        for place, written in enumerate(_as_written(raw, mark)[: len(names)]):
            if names[place][:1].isspace() and re.match(r'\s+"', written):
                return _SPACED_QUOTE.format(mark)
            is_text = any(at == place and not n.endswith("_ids") for n, at in places.items())
            if is_text and (problem := padding_problem(names[place], written)):
                return problem
    width = _width(names)
    if len(cells) < _fewest_cells(places) or any(cells[width:]):
        return f"{len(cells)} cells under {width} columns; quote text that holds {mark!r}"
    return ""


def _fewest_cells(places: Places) -> int:
    return 1 + max((at for name, at in places.items() if name not in _OPTIONAL), default=0)


def _has_all_text_quoted(raw: list[str], mark: str) -> bool:
    """As the export and R write a row. No quote in it is a stray one."""
    return all(cell[0] == '"' or _NUMBER.fullmatch(cell) for cell in _as_written(raw, mark) if cell)


def _as_written(raw: list[str], mark: str) -> list[str]:
    """A row's cells, with their quotes."""
    mark, text = re.escape(mark), "".join(raw).lstrip("\ufeff").rstrip("\r\n")
    return re.findall(rf'(?:^|(?<={mark}))("(?:[^"]|"")*+"|[^{mark}]*){mark}?', text)


def _stray_quote(raw: list[str], cells: list[str], places: Places, mark: str, width: int) -> str:
    """Where the quotes of a hand-typed row have probably not done what was meant."""
    for cell in (cells[at] for at in places.values() if at < len(cells)):
        if re.fullmatch(r' " [^"]*[^"\s]"', cell):
            return f"there is a space before the quotes of {cell!r}; remove it"
        inner = re.split("\r?\n", cell)
        if (
            not inner[0]
            and len(inner) > 1
            and inner[-1].endswith(mark)
            and inner[-1].count(mark) == width - 1
        ):
            return 'a lone quote has swallowed the next rows; write a quote mark as """"'
    joins = len(raw) > 1 and width > 1 and _joins_rows(raw, cells, places, mark, width)
    return _JOINED.format(len(raw)) if joins else ""


def _joins_rows(raw: list[str], cells: list[str], places: Places, mark: str, width: int) -> bool:
    """Whether each line would be a row too, if the quotes that span the lines were mere text."""
    written = _as_written(raw, mark)
    unquoted = {place for place, cell in enumerate(written) if cell and not cell.startswith('"')}
    # Separators in a cell that is quoted within one line separate nothing on either reading.
    bare = mark.join(cell if "\n" in cell else cell.replace(mark, " ") for cell in cells)
    rows = [line.split(mark) for line in bare.split("\n") if line.strip(f"{mark} \r")]
    # To quote every cell is how a writer says that the lines are one row.
    if not unquoted or len(rows) < 2:
        return False
    if not all(_fewest_cells(places) <= len(row) <= max(width, len(cells)) for row in rows):
        return False
    numbers = {at for at in unquoted - set(places.values()) if _NUMBER.fullmatch(written[at])}
    if unquoted != numbers and all(len(row) == width for row in rows):
        return True
    # Prose has commas, but not so placed as to leave a number under a column such as `id`.
    return all(
        at < len(row) and _NUMBER.fullmatch(row[at].strip() or "0")
        for row in rows
        for at in numbers
    )


def _unescaped(cell: str) -> str:
    return cell.replace(_CARRIAGE_RETURN, "\r")
