"""CSV and its kin."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.core.files import kind_of
from sweeper.pairs.header import HEADER_WITHIN, Header, Rows, row_error

log = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1 << 20
_OPTIONAL = (
    "system",
    "messages",
    "y_any",
    "y_any_ids",
    "y_weights",
)  # a row may stop short of them
_JOINED = (
    "a quote joins {} lines that each look like a row. If it is part of the text, put its cell in "
    "quotes and double it; if they are one row, quote every cell"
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
    lines = lines_of(header.path, text.replace("\r", _CARRIAGE_RETURN))
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first: list[str] = []
    # A header of one column shows no delimiter, and the first of these is taken.
    marks = ",\t;|" if kind_of(header.path) == ".csv" else "\t,;|"
    for number, line in enumerate(islice(lines, HEADER_WITHIN), 1):
        splits = {mark: next(csv.reader([line], delimiter=mark), []) for mark in marks}
        first = first or max(splits.values(), key=len)
        mark = max(splits, key=lambda mark: len(header.match(splits[mark])))
        if len(header.match(splits[mark])) >= header.needed:
            return _rows(header, lines, mark, number, splits[mark])
    raise header.absent(first)


def _rows(header: Header, lines: Iterator[str], mark: str, above: int, names: list[str]) -> Rows:
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    path, places, width = header.path, header.adopt(names), _width(names)
    row, line, joined = 0, above + 1, []
    try:
        for cells in csv.reader(remembered(), delimiter=mark, strict=True):
            if raw[0].startswith("\ufeff"):  # it hid a quote from the reader
                cells[0] = "\ufeff" + cells[0][1:].strip('"')
            if not any(cells) or (len(cells) == 1 and not cells[0].strip()):
                pass
            elif header.repeats(cells, names):
                places, width = header.adopt(cells), _width(cells)
            else:
                if mark == "|" and not row and (_is_a_rule(raw[0]) or not (names[0] or names[-1])):
                    problem = (
                        "this is a Markdown table, whose padding hides a target's leading space"
                    )
                    raise row_error(path, row, line, f"{problem}; save it as CSV")
                least = max((n for name, n in places.items() if name not in _OPTIONAL), default=0)
                if len(cells) <= least or any(cells[width:]):
                    problem = f"{len(cells)} cells under {width} columns"
                    raise row_error(path, row, line, f"{problem}; quote text that holds {mark!r}")
                cells += [""] * (width - len(cells))
                if problem := _doubt([cells[place] for place in places.values()], mark, width):
                    raise row_error(path, row, line, problem)
                if width > 1 and _joins_rows(raw, mark, width):
                    joined.append(row_error(path, row, line, _JOINED.format(len(raw))))
                    if mark != "," and header.needed > 1:  # prose has commas, but seldom tabs
                        raise joined[0]
                yield line, {name: _unescaped(cells[place]) for name, place in places.items()}
                row += 1
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        raise row_error(path, row, line, f"its quotes do not pair up ({error})") from None
    if joined:
        log.warning(
            "%s They are read as one, here and in %d more place(s).", joined[0], len(joined) - 1
        )


def _width(names: list[str]) -> int:
    return max(place for place, name in enumerate(names) if name.strip()) + 1


def _is_a_rule(line: str) -> bool:
    return bool(re.fullmatch(r"[\s|:+]*[-=]{2}[\s|:+=-]*", line))


def _doubt(cells: list[str], mark: str, width: int) -> str:
    """Where the quotes of a hand-typed row have probably not done what was meant."""
    for cell in cells:
        if re.fullmatch(r' " [^"]*[^"\s]"', cell):
            return f"there is a space before the quotes of {cell!r}; remove it"
        inner = cell.split("\n")
        if (
            not inner[0]
            and len(inner) > 1
            and inner[-1].endswith(mark)
            and inner[-1].count(mark) == width - 1
        ):
            return 'a lone quote has swallowed the next rows; write a quote mark as """"'
    return ""


def _joins_rows(raw: list[str], mark: str, width: int) -> bool:
    rows = [line for line in raw if line.strip()]
    is_all_quoted = rows[0].startswith('"') and rows[-1].rstrip("\n").endswith('"')
    return len(rows) > 1 and not is_all_quoted and all(row.count(mark) == width - 1 for row in rows)


def _unescaped(cell: str) -> str:
    return cell.replace(_CARRIAGE_RETURN, "\r")
