"""Reads Excel workbooks, and refuses cells that do not hold the text that was typed.

That takes each cell's type, which openpyxl gives. `polars.read_excel` silently turns a typed 007,
which Excel stores as a number, into "7", 50% into "0.5", and a formula with no value into null.
"""

import io
import zipfile
from collections.abc import Sequence
from typing import Any

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.escape import unescape

from sweeper.core.errors import InputError, first_line
from sweeper.pairs.header import HEADER_WITHIN, Header, Rows, padding_problem, row_error


def workbook_rows(data: bytes, header: Header, limit: int) -> Rows:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > limit:
                raise InputError(
                    f"{header.path} unpacks to more than the limit of {limit:,} bytes."
                )
        yield from _rows(_sheets(data, values=True), _sheets(data, values=False), header)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise InputError(f"{header.path} is not a readable workbook: {first_line(error)}") from None


def _sheets(data: bytes, values: bool) -> dict[str, Any]:
    """With what formulas last came to, or with the formulas."""
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # the size that a sheet states can be stale
    return {sheet.title: sheet for sheet in book.worksheets}


def _rows(sheets: dict[str, Any], formulas: dict[str, Any], header: Header) -> Rows:
    title, start, names = _find_header(sheets, header)
    places, row = header.adopt(names), 0
    # A stray cell far to the right would otherwise widen each row to 16,384 cells.
    width = max(place for place, name in enumerate(names) if name is not None) + 1
    both = (book[title].iter_rows(min_row=start + 1, max_col=width) for book in (sheets, formulas))
    for line, (stored, written) in enumerate(zip(*both, strict=True), start + 1):
        cells = [cell.value for cell in stored]
        # A formula that came to no text has the type `str`; one that was never worked out, `n`.
        unworked = [
            source.data_type == "f" and cell.value is None and cell.data_type == "n"
            for cell, source in zip(stored, written, strict=True)
        ]
        if all(cell in (None, "") for cell in cells) and not any(
            unworked[n] for n in places.values()
        ):
            continue
        if header.repeats(cells, names):
            places, names = header.adopt(cells), cells
            continue
        values = {name: cells[place] for name, place in places.items()}
        for name, place in places.items():
            is_used = values.get(f"{name}_ids") is None
            if is_used and (problem := _problem(name, names[place], cells[place], unworked[place])):
                raise row_error(header.path, row, line, problem)
        yield line, {n: None if cell is None else unescape(str(cell)) for n, cell in values.items()}
        row += 1


def _find_header(sheets: dict[str, Any], header: Header) -> tuple[str, int, Sequence[Any]]:
    tops = {
        title: list(sheet.iter_rows(max_row=HEADER_WITHIN, values_only=True))
        for title, sheet in sheets.items()
    }
    headers = {
        title: (title, line, cells)
        for title, rows in tops.items()
        for line, cells in reversed(list(enumerate(rows, 1)))
        if len(header.match(cells)) >= header.needed
    }
    if not headers:
        raise header.absent(next((row for rows in tops.values() for row in rows if any(row)), ()))
    if len(headers) > 1:
        raise InputError(
            f"{header.path}: the sheets {', '.join(headers)} all hold pairs. Keep one."
        )
    return next(iter(headers.values()))


def _problem(name: str, heading: str, value: Any, is_unworked: bool) -> str | None:
    if is_unworked:
        return (
            f"{name} is a formula with no stored value; open and save the workbook, or if it is "
            "text that starts with =, format the cell as text"
        )
    if name in ("x0", "y") and value in ERROR_CODES:
        return f"{name} is the error {value}; format the cell as text"
    if name in ("x0", "y") and not isinstance(value, str | None):
        return (
            f"{name} is stored as the number or date {value}, which loses leading "
            "spaces and zeros; format the cell as text"
        )
    is_text = isinstance(value, str) and not name.endswith("_ids")
    return padding_problem(str(heading), value) if is_text else None
