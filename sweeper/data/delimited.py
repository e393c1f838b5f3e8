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
from sweeper.data.header import MAX_HEADER_ROW, Header, Rows, diagnose_padding, row_error

MAX_ROW_CHARACTERS = 1 << 20
# A row may stop short of these.
_OPTIONAL = ("system", "messages", "y_any", "y_any_ids", "y_weights", "prefill")
_NUMBER = re.compile(r"\s*(?:[-+]?\d[\d.]*(?:e[-+]?\d+)?|true|false)\s*", re.IGNORECASE)
_SPACED_QUOTE = "there is a space before the quotes of a cell; remove the spaces after each {!r}"
_JOINED = (
    "a quote joins {} lines that each look like a row. If it is part of the text, put its cell in "
    "quotes and double it; if they are one row, quote every cell, or save the file as JSON Lines"
)
_MARKDOWN = "this is a Markdown table, whose padding hides a target's leading space; save it as CSV"
_MARKDOWN_RULE = re.compile(r"[\s|:+]*[-=]{2}[\s|:+=-]*")
_BARE_CR = "\ud800"  # hides a CR that ends no line; no decoded text holds a lone surrogate


def split_lines(path: Path, text: str) -> Iterator[str]:
    """Yield a text's lines with their ends, and refuse one that is too long."""
    for number, line in enumerate(re.finditer(r"[^\n]*\n|[^\n]+", text), 1):
        if line.end() - line.start() > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
            )
        yield line[0]


def read_delimited(text: str, header: Header) -> Rows:
    """Find the header and the separator, and return the rows below."""
    lines = split_lines(header.path, re.sub("\r(?!\n)", _BARE_CR, text))
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first: list[str] = []
    # A header of one column shows no separator, and the first of these is taken.
    separators = ",\t;|" if kind_of(header.path) == ".csv" else "\t,;|"
    for number, line in enumerate(islice(lines, MAX_HEADER_ROW), 1):
        splits = {sep: next(csv.reader([line], delimiter=sep), []) for sep in separators}
        first = first or max(splits.values(), key=len)
        sep = max(splits, key=lambda sep: len(header.match(splits[sep])))
        if header.is_header(splits[sep]):
            return _RowReader(header, sep, line, splits[sep]).read(lines, number + 1)
        for sep in separators:
            unpadded = next(csv.reader([line], delimiter=sep, skipinitialspace=True), [])
            if header.is_header(unpadded):
                raise InputError(f"{header.path}, line {number}: {_SPACED_QUOTE.format(sep)}.")
    raise header.not_found_error(first)


class _RowReader:
    """Reads the rows below a header. Each `_diagnose` method returns a complaint, or None."""

    def __init__(self, header: Header, sep: str, header_text: str, names: list[str]) -> None:
        self._header, self._sep = header, sep
        self._raw = [header_text]
        """The lines that the current row was parsed from."""
        self._has_quoted_header = all(cell[0] == '"' for cell in self._split_raw() if cell)
        self._use_header(names)

    def read(self, lines: Iterator[str], line: int) -> Rows:
        raw = self._raw = []

        def record_lines() -> Iterator[str]:
            for text in lines:
                raw.append(text)
                yield text

        row = 0
        try:
            for cells in csv.reader(record_lines(), delimiter=self._sep, strict=True):
                if raw[0].startswith("\ufeff"):  # it hid a quote from the reader
                    cells[0] = "\ufeff" + cells[0][1:].strip('"')
                if not any(cells) or (len(cells) == 1 and not cells[0].strip()):
                    pass
                elif self._header.is_repeated(cells, self._names):
                    self._use_header(cells)
                elif problem := self._diagnose_shape(cells, row) or self._diagnose_quotes(cells):
                    raise row_error(self._header.path, row, line, problem)
                else:
                    yield line, self._select(cells)
                    row += 1
                line += len(raw)
                raw.clear()
        except csv.Error as error:
            problem = f"its quotes do not pair up ({error})"
            raise row_error(self._header.path, row, line, problem) from None

    def _use_header(self, names: list[str]) -> None:
        self._names, self._positions = names, self._header.register(names)
        self._width = 1 + max(at for at, name in enumerate(names) if name.strip())
        optional = (*_OPTIONAL, *self._header.extra)
        required = [at for name, at in self._positions.items() if name not in optional]
        self._min_cells = 1 + max(required, default=0)

    def _select(self, cells: list[str]) -> dict[str, str]:
        cells += [""] * (self._width - len(cells))
        if self._raw[-1].endswith("\r\n"):  # then it is no part of a cell's text either
            cells = [cell.replace("\r\n", "\n") for cell in cells]
        cells = [cell.replace(_BARE_CR, "\r") for cell in cells]
        wanted = {name: cells[at] for name, at in self._positions.items()}
        return wanted | self._header.keep_cells(self._names, cells)

    def _split_raw(self) -> list[str]:
        """Split the current row into its cells as they are written, with their quotes."""
        sep, text = re.escape(self._sep), "".join(self._raw).lstrip("\ufeff").rstrip("\r\n")
        return re.findall(rf'(?:^|(?<={sep}))("(?:[^"]|"")*+"|[^{sep}]*){sep}?', text)

    def _diagnose_shape(self, cells: list[str], row: int) -> str | None:
        """Look for padding, and for too few or too many cells."""
        names, sep, width = self._names, self._sep, self._width
        has_borders = not (names[0] or names[-1])
        if sep == "|" and not row and (has_borders or _MARKDOWN_RULE.fullmatch(self._raw[0])):
            return _MARKDOWN
        if any(name != name.strip() for name in names):
            texts = [at for name, at in self._positions.items() if not name.endswith("_ids")]
            for at, written in enumerate(self._split_raw()[: len(names)]):
                if names[at][:1].isspace() and re.match(r'\s+"', written):
                    return _SPACED_QUOTE.format(sep)
                if at in texts and (problem := diagnose_padding(names[at], written)):
                    return problem
        if len(cells) < self._min_cells or any(cells[width:]):
            return f"{len(cells)} cells under {width} columns; quote text that holds {sep!r}"
        return None

    def _diagnose_quotes(self, cells: list[str]) -> str | None:
        """Look for quotes in a hand-typed row that have probably not done what was meant."""
        sep, spans_lines = self._sep, len(self._raw) > 1
        if spans_lines and self._has_quoted_header and self._has_all_text_quoted():
            return None
        for cell in (cells[at] for at in self._positions.values() if at < len(cells)):
            if re.fullmatch(r' " [^"]*[^"\s]"', cell):
                return f"there is a space before the quotes of {cell!r}; remove it"
            first, *_, last = re.split("\r?\n", cell) if "\n" in cell else (cell, "")
            if not first and last.endswith(sep) and last.count(sep) == self._width - 1:
                return 'a lone quote has swallowed the next rows; write a quote mark as """"'
        if spans_lines and self._width > 1 and self._joins_rows(cells):
            return _JOINED.format(len(self._raw))
        return None

    def _has_all_text_quoted(self) -> bool:
        """Tell whether the row is quoted as the export and R write one, with no stray quote."""
        return all(cell[0] == '"' or _NUMBER.fullmatch(cell) for cell in self._split_raw() if cell)

    def _joins_rows(self, cells: list[str]) -> bool:
        """Tell whether each line would be a row too, if the quotes that span them were mere text."""
        written, sep, width = self._split_raw(), self._sep, self._width
        unquoted = {at for at, cell in enumerate(written) if cell and not cell.startswith('"')}
        # Separators in a cell that is quoted within one line separate nothing on either reading.
        bare = sep.join(cell if "\n" in cell else cell.replace(sep, " ") for cell in cells)
        rows = [line.split(sep) for line in bare.split("\n") if line.strip(f"{sep} \r")]
        # To quote every cell is how a writer says that the lines are one row.
        if not unquoted or len(rows) < 2:
            return False
        if not all(self._min_cells <= len(row) <= max(width, len(cells)) for row in rows):
            return False
        unread = unquoted - set(self._positions.values())
        numbers = {at for at in unread if _NUMBER.fullmatch(written[at])}
        if unquoted != numbers and all(len(row) == width for row in rows):
            return True
        # Prose has commas, but not so placed as to leave a number under a column such as `id`.
        return all(
            at < len(row) and _NUMBER.fullmatch(row[at].strip() or "0")
            for row in rows
            for at in numbers
        )
