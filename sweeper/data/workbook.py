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
from sweeper.data.header import (
    MAX_HEADER_ROW,
    Header,
    Rows,
    diagnose_padding,
    may_be_a_number,
    row_error,
)


def read_workbook(data: bytes, header: Header, limit: int) -> Rows:
    """Yield the rows of the one sheet that has the header. `limit` is on its unpacked bytes."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > limit:
                raise InputError(
                    f"{header.path} unpacks to more than the limit of {limit:,} bytes."
                )
        yield from _read_rows(_load_book(data, values=True), _load_book(data, values=False), header)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise InputError(f"{header.path} is not a readable workbook: {first_line(error)}") from None


def _load_book(data: bytes, values: bool) -> dict[str, Any]:
    """Load the sheets by title, with the formulas' stored values or with the formulas."""
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # the size that a sheet states can be stale
    return {sheet.title: sheet for sheet in book.worksheets}


def _read_rows(sheets: dict[str, Any], formulas: dict[str, Any], header: Header) -> Rows:
    title, start, names = _find_header(sheets, header)
    positions, row = header.register(names), 0
    # A stray cell far to the right would otherwise widen each row to 16,384 cells.
    width = max(at for at, name in enumerate(names) if name is not None) + 1
    both = (book[title].iter_rows(min_row=start + 1, max_col=width) for book in (sheets, formulas))
    for line, (stored, written) in enumerate(zip(*both, strict=True), start + 1):
        cells = [cell.value for cell in stored]
        # A formula that came to no text has the type `str`; one that was never worked out, `n`.
        uncomputed = [
            source.data_type == "f" and cell.value is None and cell.data_type == "n"
            for cell, source in zip(stored, written, strict=True)
        ]
        if all(cell in (None, "") for cell in cells) and not any(
            uncomputed[n] for n in positions.values()
        ):
            continue
        if header.is_repeated(cells, names):
            positions, names = header.register(cells), cells
            continue
        values = {name: cells[at] for name, at in positions.items()}
        for name, at in positions.items():
            is_used = values.get(f"{name}_ids") is None
            is_used &= not (type(cells[at]) is int and may_be_a_number(name, positions))
            if is_used and (problem := _diagnose_cell(name, names[at], cells[at], uncomputed[at])):
                raise row_error(header.path, row, line, problem)
        texts = {n: None if cell is None else unescape(str(cell)) for n, cell in values.items()}
        typed = [unescape(cell) if isinstance(cell, str) else cell for cell in cells]
        yield line, texts | header.keep_cells(names, typed)
        row += 1


def _find_header(sheets: dict[str, Any], header: Header) -> tuple[str, int, Sequence[Any]]:
    """Return the header's sheet, its line and its cells."""
    tops = {
        title: list(sheet.iter_rows(max_row=MAX_HEADER_ROW, values_only=True))
        for title, sheet in sheets.items()
    }
    headers = {
        title: (title, line, cells)
        for title, rows in tops.items()
        for line, cells in reversed(list(enumerate(rows, 1)))
        if header.is_header(cells)
    }
    if not headers:
        first_row = next((row for rows in tops.values() for row in rows if any(row)), ())
        raise header.not_found_error(first_row)
    if len(headers) > 1:
        raise InputError(
            f"{header.path}: the sheets {', '.join(headers)} all hold pairs. Keep one."
        )
    return next(iter(headers.values()))


def _diagnose_cell(name: str, heading: str, value: Any, is_uncomputed: bool) -> str | None:
    """Return a complaint if a cell may not hold the text that was typed, or else None."""
    if is_uncomputed:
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
    return diagnose_padding(str(heading), value) if is_text else None
