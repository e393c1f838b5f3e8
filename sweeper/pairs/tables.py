"""Reads a table as people save it. Every cell stays as it was written: nothing is inferred."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from sweeper.core.errors import InputError, first_line
from sweeper.core.files import kind_of, read_bytes, read_text
from sweeper.model.vocabulary import surrogate_problem
from sweeper.pairs.delimited import delimited_rows, lines_of
from sweeper.pairs.header import Header, Rows, row_error

MAX_BYTES = 1 << 30
_PARQUET, _WORKBOOK = (".parquet", ".pq"), (".xlsx", ".xlsm")
_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")
TABLE_KINDS = (*_PARQUET, *_WORKBOOK, *_JSON, *_DELIMITED)


@dataclass(frozen=True)
class Table:
    path: Path
    frame: pl.DataFrame
    """The wanted columns that it has: text, or whatever types a Parquet file gave them."""
    lines: Sequence[int]
    ignored: Sequence[str] = ()
    """Its other columns."""
    renamed: Sequence[str] = ()
    """Our names for the columns that the job itself has pointed out."""

    def error(self, row: int, problem: str) -> InputError:
        return row_error(self.path, row, self.lines[row] if self.lines else 0, problem)


def read_table(
    path: Path,
    names: Mapping[str, str],
    renamed: Mapping[str, str] | None = None,
    encoding: str | None = None,
    *,
    of_texts: bool = False,
    records: Sequence[Any] | None = None,
    extra: Collection[str] = (),
) -> Table:
    """Read the columns in `names`, which maps each accepted header, in lower case, to our name.

    `renamed` and `encoding` are the job's keys. With None for `renamed`, no job names the file.
    A table `of_texts` needs only the first of them, and may be a bare list of texts. With
    `records`, as a JSON array would hold them, no file is read. The `extra` columns are read too,
    but do not make a row the header, and are still listed as ignored.
    """
    header, kind = Header(path, names, renamed or {}, 1 if of_texts else 2, extra), kind_of(path)
    lines: list[int] = []
    if records is not None:
        frame = _collect(path, _record_rows(((0, record) for record in records), header), lines)
    elif kind in _PARQUET:
        frame = _parquet(read_bytes(path, MAX_BYTES), header)
    elif kind in _WORKBOOK:
        from sweeper.pairs.workbook import workbook_rows

        frame = _collect(path, workbook_rows(read_bytes(path, MAX_BYTES), header, MAX_BYTES), lines)
    elif kind in (*TABLE_KINDS, ".txt", ""):
        read = _json_rows if kind in _JSON else delimited_rows
        read = _text_rows if of_texts and kind not in TABLE_KINDS else read
        text = read_text(path, MAX_BYTES, encoding, has_key=renamed is not None)
        frame = _collect(path, read(text, header), lines)
    else:
        raise InputError(f"{path}: a table is a .csv, .tsv, .json, .jsonl, .parquet or .xlsx file.")
    if frame.is_empty():
        raise InputError(f"{path} has no rows.")
    for ours, theirs in header.renamed.items():
        if ours not in frame.columns:
            raise InputError(f"{path} has no column '{theirs}', which pairs.columns names.")
    return Table(path, frame, lines, list(header.ignored), list(header.renamed))


def _collect(path: Path, rows: Rows, lines: list[int]) -> pl.DataFrame:
    chunks = []
    while chunk := list(islice(rows, 50_000)):
        for line, cells in chunk:
            for name, cell in cells.items():
                if cell and (problem := surrogate_problem(cell)):
                    raise row_error(path, len(lines), line, f"{name} {problem}")
            lines.append(line)
        names = dict.fromkeys(name for _, cells in chunk for name in cells)
        data = {name: [cells.get(name) for _, cells in chunk] for name in names}
        chunks.append(pl.DataFrame(data, schema=dict.fromkeys(names, pl.String)))
    return pl.concat(chunks, how="diagonal") if chunks else pl.DataFrame()


def _parquet(data: bytes, header: Header) -> pl.DataFrame:
    try:
        names = list(pl.scan_parquet(data).collect_schema())
        wanted = {names[place]: name for name, place in header.adopt(names).items()}
        if len(header.match(names)) < header.needed:
            raise header.absent(names)
        return (
            pl.scan_parquet(data)
            .select(pl.nth(names.index(n)).alias(wanted[n]) for n in wanted)
            .collect()
        )
    except (pl.exceptions.PolarsError, OSError) as error:
        problem = first_line(error)
        raise InputError(f"{header.path} is not a readable Parquet file: {problem}") from None


def _text_rows(text: str, header: Header) -> Rows:
    """One text a line, unless a header shows that there are columns."""
    first = text.lstrip().partition("\n")[0].rstrip()
    if "\t" in first and header.match(first.split("\t")):
        return delimited_rows(text, header)
    lines = (line.lstrip("\ufeff").rstrip() for line in lines_of(header.path, text))
    filled = ((number, line) for number, line in enumerate(lines, 1) if line)
    named = [*header.match([first])]
    name = named[0] if named else header.names[header.first_name]
    return ((number, {name: line}) for number, line in islice(filled, len(named), None))


def _json_rows(text: str, header: Header) -> Rows:
    return _record_rows(_records(header.path, text), header)


def _record_rows(records: Iterator[tuple[int, Any]], header: Header) -> Rows:
    for row, (line, record) in enumerate(records):
        if isinstance(record, str) and header.needed == 1:
            record = {header.first_name: record}
        if not isinstance(record, dict):
            problem = "each line should be one JSON object, or the file one array of them"
            raise row_error(header.path, row, line, problem)
        values = list(record.values())
        cells = {name: values[place] for name, place in header.adopt(list(record)).items()}
        if not cells.keys() - header.extra:
            if not row:
                raise header.absent(list(record))
            raise row_error(header.path, row, line, f"it has none of {', '.join(header.names)}")
        for name, value in cells.items():
            if not isinstance(value, str | None):
                is_nested = isinstance(value, dict | list)
                if name in ("x0", "y") or (name in ("text", "system") and is_nested):
                    hint = "; from pandas, save it with orient='records'" * isinstance(value, dict)
                    raise row_error(
                        header.path, row, line, f"{name} should be text in quotes{hint}"
                    )
                cells[name] = json.dumps(value, ensure_ascii=False, default=repr)
        yield line, cells


def _records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Those of one array, or one for each line. What is not JSON gives None."""
    if text[:1000].lstrip().startswith("["):
        try:
            yield from ((0, record) for record in json.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not one JSON array: {first_line(error)}.") from None
        return
    for number, line in enumerate(lines_of(path, text), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                yield number, None
