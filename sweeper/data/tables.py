"""Reads a table as people save it. Every cell stays as it was written: nothing is inferred."""

import ast
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import polars as pl

from sweeper.core.errors import InputError, first_line
from sweeper.core.files import kind_of, read_bytes, read_text
from sweeper.data.delimited import read_delimited, split_lines
from sweeper.data.header import CELLS, Header, Kept, Rows, may_be_a_number, row_error
from sweeper.data.own_columns import is_storable, list_own, parse_cells
from sweeper.model.vocabulary import diagnose_surrogates

MAX_BYTES = 1 << 30
_PARQUET, _WORKBOOK = (".parquet", ".pq"), (".xlsx", ".xlsm")
_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")
TABLE_KINDS = (*_PARQUET, *_WORKBOOK, *_JSON, *_DELIMITED)


@dataclass(frozen=True)
class Table:
    """A table that has been read, with what is needed to point at one of its rows."""

    path: Path
    frame: pl.DataFrame
    """The wanted columns that it has: text, or whatever types a Parquet file gave them."""
    lines: Sequence[int]
    """The line of the file at which each row starts, if the format has lines."""
    ignored: Sequence[str] = ()
    """Its other columns."""
    renamed: Sequence[str] = ()
    """Our names for the columns that the job itself has pointed out."""
    headings: Mapping[str, str] = field(default_factory=dict)
    """The file's own for each wanted column."""
    own: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The user's own columns, where cells are kept."""
    origins: Sequence[int] = ()
    """Where a row of the file has become several, the file's row for each."""

    def is_filled(self, name: str) -> bool:
        column = self.frame[name]
        return bool((column != "").any() if column.dtype == pl.String else column.count())

    def take(self, rows: Sequence[int]) -> "Table":
        """Return these rows, which may repeat. An error still names the file's row."""
        own = self.own[rows] if self.own.width else self.own
        origins = [self.origins[row] for row in rows] if self.origins else rows
        return replace(self, frame=self.frame[rows], own=own, origins=origins)

    def error(self, row: int, problem: str) -> InputError:
        row = self.origins[row] if self.origins else row
        return row_error(self.path, row, self.lines[row] if self.lines else 0, problem)


def read_table(
    path: Path,
    names: Mapping[str, str],
    renamed: Mapping[str, str] | None = None,
    encoding: str | None = None,
    *,
    texts_only: bool = False,
    records: Sequence[Any] | None = None,
    extra: Collection[str] = (),
    keeps_cells: Kept = None,
) -> Table:
    """Read the columns in `names`, which maps each accepted header, in lower case, to our name.

    `renamed` and `encoding` are the job's keys. With None for `renamed`, no job names the file.
    With `texts_only`, a table needs only the first column, and may be a bare list of texts. With
    `records`, as a JSON array would hold them, no file is read. The `extra` columns are read too,
    but do not make a row the header, and are still listed as ignored. With `keeps_cells`, the
    table has the user's own columns, and with "all" its frame has `CELLS` too.
    """
    header = Header(path, names, renamed or {}, 1 if texts_only else 2, extra, keeps_cells)
    kind = kind_of(path)
    lines: list[int] = []
    own = None
    if records is not None:
        frame = _build_frame(path, _read_records(zip(repeat(0), records), header), lines)
    elif kind in _PARQUET:
        frame, own = _read_parquet(read_bytes(path, MAX_BYTES), header)
    elif kind in _WORKBOOK:
        from sweeper.data.workbook import read_workbook

        rows = read_workbook(read_bytes(path, MAX_BYTES), header, MAX_BYTES)
        frame = _build_frame(path, rows, lines)
    elif kind in (*TABLE_KINDS, ".txt", ""):
        read = _read_json if kind in _JSON else read_delimited
        read = _read_text_lines if texts_only and kind not in TABLE_KINDS else read
        text = read_text(path, MAX_BYTES, encoding, has_key=renamed is not None)
        frame = _build_frame(path, read(text, header), lines)
    else:
        raise InputError(f"{path}: a table is a .csv, .tsv, .json, .jsonl, .parquet or .xlsx file.")
    if frame.is_empty():
        raise InputError(f"{path} has no rows.")
    for ours, theirs in header.renamed.items():
        if ours not in frame.columns:
            raise InputError(f"{path} has no column '{theirs}', which pairs.columns names.")
    if own is None:
        own = (
            parse_cells(frame[CELLS], list_own([*header.ignored]))
            if CELLS in frame
            else pl.DataFrame()
        )
    frame = frame if keeps_cells == "all" else frame.drop(CELLS, strict=False)
    return Table(path, frame, lines, [*header.ignored], [*header.renamed], header.headings, own)


def parse_list(cell: Any) -> Any:
    """Parse a cell that spells a list. Any other cell is returned as it is."""
    # pandas writes a list into a CSV as Python would print it.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            cell = parse(cell) if isinstance(cell, str) and cell else cell
    values = [cell]  # an escape in the cell's text may only now have become a surrogate
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values.extend(value.items())
        elif isinstance(value, list | tuple):
            values.extend(value)
        elif isinstance(value, str) and (problem := diagnose_surrogates(value)):
            raise InputError(f"a list {problem}")
    return cell


def _build_frame(path: Path, rows: Rows, lines: list[int]) -> pl.DataFrame:
    """Collect rows into a frame of text, and append each row's line number to `lines`."""
    chunks = []
    while chunk := list(islice(rows, 50_000)):
        for line, cells in chunk:
            for name, cell in cells.items():
                if cell and (problem := diagnose_surrogates(cell)):
                    raise row_error(path, len(lines), line, f"{name} {problem}")
            lines.append(line)
        names = dict.fromkeys(name for _, cells in chunk for name in cells)
        data = {name: [cells.get(name) for _, cells in chunk] for name in names}
        chunks.append(pl.DataFrame(data, schema=dict.fromkeys(names, pl.String)))
    return pl.concat(chunks, how="diagonal") if chunks else pl.DataFrame()


def _read_parquet(data: bytes, header: Header) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the wanted columns, and the user's own with their types."""
    try:
        names = list(pl.scan_parquet(data).collect_schema())
        wanted = {names[position]: name for name, position in header.register(names).items()}
        if not header.is_header(names):
            raise header.not_found_error(names)
        columns = (pl.nth(names.index(name)).alias(ours) for name, ours in wanted.items())
        frame = pl.scan_parquet(data).select(columns).collect()
        if header.keeps_cells == "all":
            kept = (
                header.keep_cells(names, row)[CELLS] for row in pl.read_parquet(data).iter_rows()
            )
            frame = frame.with_columns(pl.Series(CELLS, kept, pl.String))
        kept_names = list_own(
            [name for name in names if name.strip() in header.ignored and header.keeps_cells]
        )
        own = (
            pl.scan_parquet(data).select(pl.nth([*map(names.index, kept_names)])).collect()
            if kept_names
            else pl.DataFrame()
        )
        return frame, pl.DataFrame([column for column in own if is_storable(column)])
    except (pl.exceptions.PolarsError, OSError) as error:
        problem = first_line(error)
        raise InputError(f"{header.path} is not a readable Parquet file: {problem}") from None


def _read_text_lines(text: str, header: Header) -> Rows:
    """Read one text a line, unless a header shows that there are columns."""
    first = text.lstrip().partition("\n")[0].rstrip()
    if "\t" in first and header.match(first.split("\t")):
        return read_delimited(text, header)
    lines = (line.lstrip("\ufeff").rstrip() for line in split_lines(header.path, text))
    filled = ((number, line) for number, line in enumerate(lines, 1) if line)
    named = [*header.match([first])]
    name = named[0] if named else header.names[header.first_name]
    return ((number, {name: line}) for number, line in islice(filled, len(named), None))


def _read_json(text: str, header: Header) -> Rows:
    return _read_records(_parse_json(header.path, text), header)


def _read_records(records: Iterator[tuple[int, Any]], header: Header) -> Rows:
    """Yield the wanted cells of numbered records, with any value that is not text as JSON."""
    for row, (line, record) in enumerate(records):
        if isinstance(record, str) and header.min_matches == 1:
            record = {header.first_name: record}
        if not isinstance(record, dict):
            problem = "each line should be one JSON object, or the file one array of them"
            raise row_error(header.path, row, line, problem)
        values = list(record.values())
        cells = {name: values[position] for name, position in header.register(list(record)).items()}
        if not cells.keys() - header.extra:
            if not row:
                raise header.not_found_error(list(record))
            raise row_error(header.path, row, line, f"it has none of {', '.join(header.names)}")
        for name, value in cells.items():
            if not isinstance(value, str | None):
                is_nested = isinstance(value, dict | list)
                is_index = type(value) in (int, float) and may_be_a_number(name, cells)
                is_text = name in ("x0", "y", "prefill") and not is_index
                if is_text or (name in ("text", "system") and is_nested):
                    hint = "; from pandas, save it with orient='records'" * isinstance(value, dict)
                    raise row_error(
                        header.path, row, line, f"{name} should be text in quotes{hint}"
                    )
                cells[name] = json.dumps(value, ensure_ascii=False, default=repr)
        yield line, cells | header.keep_cells(list(record), values)


def _parse_json(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield the records of a JSON array or of JSON Lines. A line that is not JSON gives None."""
    if text[:1000].lstrip().startswith("["):
        try:
            yield from ((0, record) for record in json.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not one JSON array: {first_line(error)}.") from None
        return
    for number, line in enumerate(split_lines(path, text), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                yield number, None
