"""Reading the files that people save."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from sweeper.core.errors import InputError, first_line

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "UTF-8",
    codecs.BOM_UTF32_LE: "UTF-32-LE",  # ahead of UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


def kind_of(path: Path) -> str:
    """Its suffix, or for a gzipped file that of what is inside."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path.is_dir():
            raise InputError(f"{path} is not a file.")
        if (size := path.stat().st_size) > limit:
            raise InputError(f"{path} has {size:,} bytes; the limit is {limit:,}.")
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            data: bytes = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {why}.") from None
    if len(data) > limit:
        raise InputError(f"{path} unpacks to more than the limit of {limit:,} bytes.")
    return data


def read_text(path: Path, limit: int, encoding: str | None = None, *, has_key: bool = False) -> str:
    """Read a file in the encoding of its byte order mark, or else in `encoding`, or else as UTF-8.

    Line ends like that of the first line become LF. `has_key` says that `pairs.encoding` applies
    to this file, so that a refusal may offer it.
    """
    data = read_bytes(path, limit)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    encoding = marked or encoding or "UTF-8"
    try:
        text = data.decode(encoding)
        # UTF-16 with no mark can be valid UTF-8, but has a zero byte beside its first line end.
        if re.match(r"[^\n\0]*+\n?\0", text):
            raise UnicodeDecodeError(encoding, b"\0", 0, 1, "a zero byte")
    except UnicodeDecodeError as error:
        line = _with_line_feeds(error.object[: error.start].decode(encoding, "replace")).count("\n")
        remedy = "Save it as UTF-8"
        if has_key and marked:
            remedy += "; its byte order mark overrules pairs.encoding"
        elif has_key:
            remedy += ", or name its encoding in pairs.encoding, such as cp1252 or utf-16-le"
        raise InputError(
            f"{path}, line {line + 1}: the byte 0x{error.object[error.start]:02x} is not text in "
            f"{encoding}. {remedy}."
        ) from None
    return _with_line_feeds(text.removeprefix("\ufeff"))


def _with_line_feeds(text: str) -> str:
    first_end = re.search(r"\r{0,2}\n|\r", text)
    if first_end is None or first_end[0] == "\n":
        return text
    if first_end[0] == "\r":
        return re.sub(r"\r\n?", "\n", text)
    # csv.writer on Windows doubles the CR, except inside cells.
    return text.replace(first_end[0], "\n").replace("\r\n", "\n")
