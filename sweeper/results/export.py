"""Writes a table in the format that its name asks for."""

import io
import json
import os
from collections.abc import Iterable

import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.text import FORMULA
from sweeper.store.columns import IDS
from sweeper.store.directory import find_owning_run
from sweeper.store.folder import Folder, LocalFolder, describe_error, open_folder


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


def write_table(frame: pl.DataFrame, destination: str) -> None:
    suffix, buffer = check_destination(destination), io.BytesIO()
    if suffix == ".parquet":
        frame.write_parquet(buffer)
    elif suffix == ".jsonl":
        frame.write_ndjson(buffer)
    else:
        buffer.write(to_csv(frame))
    write_file(destination, buffer.getvalue())


def write_file(destination: str, data: bytes) -> None:
    folder, name = _split_destination(destination)
    try:
        folder.write(name, data)
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {describe_error(error)}.") from None


def to_csv(frame: pl.DataFrame) -> bytes:
    """Write a table as CSV.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    texts = (
        pl.col(pl.String)
        .str.replace(f"^{FORMULA}", "'${1}")
        .str.replace_all("\0", "\\x00", literal=True)
    )
    lists = [_format_lists(column) for column in frame if isinstance(column.dtype, pl.List)]
    # Quoting all text keeps a spreadsheet that splits at semicolons from finding a formula inside.
    return (
        frame.with_columns(texts).with_columns(lists).write_csv(quote_style="non_numeric").encode()
    )


def _format_lists(column: pl.Series) -> pl.Series:
    """Write each list as JSON."""
    if column.dtype == IDS:  # there can be millions
        return ("[" + column.cast(pl.List(pl.String)).list.join(", ") + "]").alias(column.name)
    cells = (
        None if items is None else json.dumps(items, ensure_ascii=False)
        for items in column.to_list()
    )
    return pl.Series(column.name, cells, pl.String)
