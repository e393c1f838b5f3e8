"""CSV and its kin."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.pairs.header import HEADER_WITHIN, Header, Rows, row_error

log = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1 << 20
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
    for number, line in enumerate(islice(lines, HEADER_WITHIN), 1):
        splits = {mark: next(csv.reader([line], delimiter=mark), []) for mark in ",\t;|"}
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
    row, line = 0, above + 1
    try:
        for cells in csv.reader(remembered(), delimiter=mark, strict=True):
            if raw[0].startswith("\ufeff"):  # it hid a quote from the reader
                cells[0] = "\ufeff" + cells[0][1:].strip('"')
            if not any(cells) or (len(cells) == 1 and not cells[0].strip()):
                pass
            elif header.repeats(cells, names):
                places, width = header.adopt(cells), _width(cells)
            else:
                if not row and _is_a_rule(raw[0], mark):
                    problem = (
                        "this is a Markdown table, whose padding hides a target's leading space"
                    )
                    raise row_error(path, row, line, f"{problem}; save it as CSV")
                if len(cells) <= max(places.values()) or any(cells[width:]):
                    problem = f"{len(cells)} cells under {width} columns"
                    raise row_error(path, row, line, f"{problem}; quote text that holds {mark!r}")
                if problem := _doubt([cells[place] for place in places.values()], raw, mark, width):
                    raise row_error(path, row, line, problem)
                yield line, {name: _unescaped(cells[place]) for name, place in places.items()}
                row += 1
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        raise row_error(path, row, line, f"its quotes do not pair up ({error})") from None


def _width(names: list[str]) -> int:
    return max(place for place, name in enumerate(names) if name.strip()) + 1


def _is_a_rule(line: str, mark: str) -> bool:
    return mark == "|" and bool(re.fullmatch(r"[\s|:+]*-[\s|:+-]*-[\s|:+]*", line))


def _doubt(cells: list[str], raw: list[str], mark: str, width: int) -> str:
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
    # Prose has commas, so two lines with one each are no evidence.
    if width > 1 and len(raw) > (2 if mark == "," else 1) and "".join(raw).count('"') == 2:
        rows = [line.split(mark) for line in raw if line.strip()]
        if all(len(own) == width and own[-1].strip() for own in rows):
            return (
                f"a quote joins {len(raw)} lines that each look like a row. If it is part of the "
                "text, put its cell in quotes and double it; if they are one row, quote every cell"
            )
    return ""


def _unescaped(cell: str) -> str:
    return cell.replace(_CARRIAGE_RETURN, "\r")
