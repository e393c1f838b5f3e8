"""Writes a table in the format that its name asks for."""

import io
import os

import polars as pl

from sweeper.core.errors import InputError
from sweeper.store.folder import open_folder, reason

_FORMULA = r"^('*\s*[=+\-@]|'*[\t\r])"


def check_destination(destination: str) -> str:
    suffix = os.path.splitext(destination)[1].lower()
    if suffix not in (".parquet", ".csv", ".jsonl"):
        raise InputError(
            f"Cannot write '{destination}': its name should end in .parquet, .csv or .jsonl."
        )
    return suffix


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
    directory, name = os.path.split(destination)
    try:
        open_folder(directory or ".").write(name, data)
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {reason(error)}.") from None


def to_csv(frame: pl.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts = (
        pl.col(pl.String)
        .str.replace(_FORMULA, "'${1}")
        .str.replace_all("\0", "\\x00", literal=True)
    )
    lists = [
        ("[" + pl.col(name).cast(pl.List(pl.String)).list.join(", ") + "]").alias(name)
        for name, dtype in frame.schema.items()
        if isinstance(dtype, pl.List)
    ]
    # Quoting all text keeps a spreadsheet that splits at semicolons from finding a formula inside.
    return (
        frame.with_columns(texts).with_columns(lists).write_csv(quote_style="non_numeric").encode()
    )
