"""Reads a table as people save it. Every cell stays as it was written: nothing is inferred."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from sweeper.core.errors import InputError, first_line
from sweeper.core.text import check_file, read_text

MAX_BYTES = 1 << 30
MAX_ROW_CHARACTERS = 1 << 20
_HEADER_WITHIN = 20  # rows
_CARRIAGE_RETURN = "\ud800"  # stands in for a bare one; no decoded text holds a lone surrogate

Rows = Iterator[tuple[int, Mapping[str, Any]]]
"""The number of a line in the file (0 if it has none), and that row's cells."""


@dataclass(frozen=True)
class Table:
    path: Path
    frame: pl.DataFrame
    """The wanted columns that it has: text, or whatever types a Parquet file gave them."""
    lines: Sequence[int]

    def error(self, row: int, problem: str) -> InputError:
        return _row_error(self.path, row, self.lines[row] if self.lines else 0, problem)


def _row_error(path: Path, row: int, line: int, problem: str) -> InputError:
    return InputError(f"{path}, row {row + 1}{f' (line {line})' if line else ''}: {problem}.")


def read_table(path: Path, columns: Mapping[str, str]) -> Table:
    """`columns` maps each accepted header, in lower case, to the name that it gets."""
    check_file(path, MAX_BYTES)
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        table = _parquet(path, columns)
    elif suffix in (".xlsx", ".xlsm"):
        table = _collect(path, _workbook(path, columns))
    elif suffix in (".jsonl", ".ndjson", ".json"):
        table = _collect(path, _json_lines(path, columns))
    elif suffix in (".csv", ".tsv", ".txt", ".tab", ""):
        table = _collect(path, _delimited(path, columns))
    else:
        raise InputError(f"{path}: a table is a .csv, .tsv, .jsonl, .parquet or .xlsx file.")
    if table.frame.is_empty():
        raise InputError(f"{path} has no rows.")
    return table


def _match(path: Path, header: Sequence[Any], columns: Mapping[str, str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, cell in enumerate(header):
        name = columns.get(re.sub(r"[\s-]+", "_", str(cell).strip().lower()))
        if name in places:
            first = header[places[name]]
            raise InputError(f"{path}: the columns '{first}' and '{cell}' both mean {name}.")
        if name is not None:
            places[name] = place
    return places


def _needed(columns: Mapping[str, str]) -> int:
    """How many known names make a row the header. One alone could be a title."""
    return min(2, len(columns))


def _no_header(path: Path, columns: Mapping[str, str]) -> InputError:
    names = ", ".join(list(dict.fromkeys(columns.values()))[:4])
    return InputError(
        f"{path} has no header with {_needed(columns)} or more of the columns {names}."
    )


def _collect(path: Path, rows: Rows) -> Table:
    lines: list[int] = []
    chunks = []
    while chunk := list(islice(rows, 50_000)):
        lines.extend(line for line, _ in chunk)
        names = dict.fromkeys(name for _, cells in chunk for name in cells)
        data = {name: [cells.get(name) for _, cells in chunk] for name in names}
        chunks.append(pl.DataFrame(data, schema=dict.fromkeys(names, pl.String)))
    return Table(path, pl.concat(chunks, how="diagonal") if chunks else pl.DataFrame(), lines)


def _parquet(path: Path, columns: Mapping[str, str]) -> Table:
    try:
        header = list(pl.scan_parquet(path, glob=False).collect_schema())
        wanted = {header[place]: name for name, place in _match(path, header, columns).items()}
        if len(wanted) < _needed(columns):
            raise _no_header(path, columns)
        return Table(
            path, pl.read_parquet(path, columns=list(wanted), glob=False).rename(wanted), []
        )
    except (pl.exceptions.PolarsError, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def _lines_of(path: Path) -> str:
    text = read_text(path, MAX_BYTES)
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
            )
    return text


def _json_lines(path: Path, columns: Mapping[str, str]) -> Rows:
    lines = ((n, line) for n, line in enumerate(io.StringIO(_lines_of(path)), 1) if line.strip())
    for row, (number, line) in enumerate(lines):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise _row_error(path, row, number, "each line should be one JSON object")
        values = list(record.values())
        cells = {name: values[place] for name, place in _match(path, list(record), columns).items()}
        if not cells:
            raise _row_error(path, row, number, f"it has none of the keys {', '.join(columns)}")
        for name, value in cells.items():
            if value is not None and not isinstance(value, str):
                if name in ("x0", "y"):
                    raise _row_error(path, row, number, f"{name} should be text in quotes")
                cells[name] = json.dumps(value)
            elif value is not None:
                cells[name] = value.encode("utf-8", "replace").decode()
        yield number, cells


def _delimited(path: Path, columns: Mapping[str, str]) -> Rows:
    text = _lines_of(path).replace("\r", _CARRIAGE_RETURN)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(islice(io.StringIO(text), _HEADER_WITHIN))
    for skipped, line in enumerate(top):
        headers = {mark: next(csv.reader([line], delimiter=mark), []) for mark in ",\t;|"}
        mark = max(headers, key=lambda mark: len(_match(path, headers[mark], columns)))
        places = _match(path, headers[mark], columns)
        if len(places) >= _needed(columns):
            return _delimited_rows(path, text, mark, skipped + 1, headers[mark], places)
    raise _no_header(path, columns)


def _delimited_rows(
    path: Path, text: str, mark: str, skipped: int, header: list[str], places: dict[str, int]
) -> Rows:
    reader = csv.reader(islice(io.StringIO(text), skipped, None), delimiter=mark, strict=True)
    width = max(place for place, name in enumerate(header) if name.strip()) + 1
    row, line = 0, skipped + 1
    try:
        for cells in reader:
            blank = not any(cells) or (len(cells) == 1 and not cells[0].strip())
            if not blank and cells != header:
                if len(cells) <= max(places.values()) or any(cells[width:]):
                    problem = (
                        f"{len(cells)} cells under {width} columns; quote text that holds {mark!r}"
                    )
                    raise _row_error(path, row, line, problem)
                if problem := _doubt([cells[place] for place in places.values()], mark, width):
                    raise _row_error(path, row, line, problem)
                yield line, {name: _unescaped(cells[place]) for name, place in places.items()}
                row += 1
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise _row_error(path, row, line, f"its quotes do not pair up ({error})") from None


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


def _unescaped(cell: str) -> str:
    return cell.replace(_CARRIAGE_RETURN, "\r")


def _workbook(path: Path, columns: Mapping[str, str]) -> Rows:
    import openpyxl
    from openpyxl.cell.cell import ERROR_CODES
    from openpyxl.utils.escape import unescape

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES:,} bytes.")
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # the size that a sheet states can be stale
        sheets = {sheet.title: list(sheet.iter_rows(values_only=True)) for sheet in book.worksheets}
        book.close()
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise InputError(f"{path} is not a readable workbook: {first_line(error)}") from None
    found = {
        title: (line, places)
        for title, cells in sheets.items()
        for line, header in reversed(list(enumerate(cells[:_HEADER_WITHIN], 1)))
        if len(places := _match(path, header, columns)) >= _needed(columns)
    }
    if not found:
        raise _no_header(path, columns)
    if len(found) > 1:
        raise InputError(f"{path}: the sheets {', '.join(found)} all hold pairs. Keep one.")
    ((title, (start, places)),) = found.items()
    filled = (
        (line, cells)
        for line, cells in enumerate(sheets[title][start:], start + 1)
        if any(cell not in (None, "") for cell in cells)
    )
    for row, (line, cells) in enumerate(filled):
        values = {
            name: cells[place] if place < len(cells) else None for name, place in places.items()
        }
        for name in ("x0", "y"):
            if values.get(name) in ERROR_CODES and values.get(f"{name}_ids") is None:
                problem = f"{name} is the error {values[name]}; format the cell as text"
                raise _row_error(path, row, line, problem)
            if not isinstance(values.get(name), str | None) and values.get(f"{name}_ids") is None:
                problem = (
                    f"{name} is stored as the number or date {values[name]}, which loses leading "
                    "spaces and zeros; format the cell as text"
                )
                raise _row_error(path, row, line, problem)
        yield (
            line,
            {name: None if cell is None else unescape(str(cell)) for name, cell in values.items()},
        )
