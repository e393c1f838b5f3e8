"""Writes a table in the format that its name asks for."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial

import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.text import FORMULA
from sweeper.store.columns import IDS
from sweeper.store.directory import find_owning_run
from sweeper.store.folder import Contents, Folder, LocalFolder, describe_error, open_folder


def check_destination(destination: str, inputs: Iterable[str | None] = ()) -> str:
    """Refuse a name that cannot be written, or that is among `inputs`. Returns its suffix."""
    suffix = os.path.splitext(destination)[1].lower()
    if suffix not in (".parquet", ".csv", ".jsonl"):
        raise InputError(
            f"Cannot write '{destination}': its name should end in .parquet, .csv or .jsonl."
        )
    folder, name = _split_destination(destination)
    if isinstance(folder, LocalFolder) and os.path.exists(path := folder.path / name):
        for source in filter(os.path.exists, map(os.path.expanduser, filter(None, inputs))):
            if any(place.samefile(source) for place in (path, *path.resolve().parents)):
                raise InputError(
                    f"Cannot write {destination}: the pairs were read from it. Choose another name."
                )
    return suffix


def _split_destination(destination: str) -> tuple[Folder, str]:
    directory, name = os.path.split(destination)
    folder = open_folder(directory or ".")
    try:
        run = find_owning_run(folder, name)
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {describe_error(error)}.") from None
    if run is not None:
        raise InputError(
            f"Cannot write {destination}: the run in {run} keeps its own data there. "
            "Choose another name."
        )
    return folder, name


def write_table(table: pl.DataFrame | Iterable[pl.DataFrame], destination: str) -> None:
    """Write a table that is given whole, or as one or more chunks of rows."""
    chunks = [table] if isinstance(table, pl.DataFrame) else table
    write_file(destination, _encode_chunks(chunks, check_destination(destination)))


def _encode_chunks(chunks: Iterable[pl.DataFrame], suffix: str) -> Iterator[bytes]:
    if suffix == ".parquet":
        with tempfile.TemporaryDirectory() as scratch:  # a large table would fill the memory
            parts: list[str] = []
            for chunk in chunks:
                parts.append(os.path.join(scratch, f"{len(parts)}.parquet"))
                chunk.write_parquet(parts[-1])
            with tempfile.TemporaryFile() as whole:
                pl.scan_parquet(parts, glob=False).sink_parquet(whole)
                whole.seek(0)
                yield from iter(partial(whole.read, 1 << 24), b"")
        return
    for number, chunk in enumerate(chunks):
        yield chunk.write_ndjson().encode() if suffix == ".jsonl" else to_csv(chunk, number == 0)


def write_file(destination: str, data: Contents) -> None:
    folder, name = _split_destination(destination)
    try:
        folder.write(name, data)
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {describe_error(error)}.") from None


def to_csv(frame: pl.DataFrame, has_header: bool = True) -> bytes:
    """Write a table as CSV.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    frame = frame.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
    frame.columns = [re.sub(f"^{FORMULA}", r"'\1", name) for name in frame.columns]
    texts = (
        pl.col(pl.String)
        .str.replace(f"^{FORMULA}", "'${1}")
        .str.replace_all("\0", "\\x00", literal=True)
    )
    lists = [_format_lists(column) for column in frame if column.dtype.is_nested()]
    durations = pl.col(pl.Duration).dt.to_string()
    # Quoting all text keeps a spreadsheet that splits at semicolons from finding a formula inside.
    cells = frame.with_columns(texts).with_columns(durations, *lists)
    return cells.write_csv(include_header=has_header, quote_style="non_numeric").encode()


def _format_lists(column: pl.Series) -> pl.Series:
    """Write each list or object as JSON."""
    if column.dtype == IDS:  # there can be millions
        return ("[" + column.cast(pl.List(pl.String)).list.join(", ") + "]").alias(column.name)
    cells = (
        None if items is None else json.dumps(items, ensure_ascii=False, default=str)
        for items in column.to_list()
    )
    return pl.Series(column.name, cells, pl.String)
