"""Reading the files that people save."""

import gzip
import logging
import math
import zlib
from pathlib import Path

import charset_normalizer

from sweeper.core.errors import InputError, first_line

log = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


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


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """With CRLF read as LF."""
    try:
        text = _decoded(path, read_bytes(path, limit), encoding)
    except UnicodeError:
        text = None
    if text is None or text[:1000].count("\0") * 4 > len(text[:1000]):
        tried = encoding or "UTF-8, Windows-1252, or UTF-16 with a byte order mark"
        raise InputError(f"{path} is not text in {tried}. Save it as UTF-8, or set pairs.encoding.")
    # csv.writer on Windows doubles the CR, and then does so on the first line too.
    doubled = text.endswith("\r\r", 0, max(0, text.find("\n")))
    text = text.replace("\r\r\n" if doubled else "\r\n", "\n").replace("\r\n", "\n")
    return text if "\n" in text else text.replace("\r", "\n")


def _decoded(path: Path, data: bytes, encoding: str | None) -> str | None:
    if encoding:
        return data.decode(encoding).removeprefix("\ufeff")
    # How odd the text looks must not count: valid UTF-8 such as "½, $$" would lose to Windows-1252.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda one: _ENCODINGS.index(one.encoding), default=None)
    if match is not None and match.encoding != "utf_8":
        doubt = "" if match.bom else " If that garbles it, save it as UTF-8 or set pairs.encoding."
        log.warning("%s is read as %s.%s", path, match.encoding.replace("_", "-"), doubt)
    return None if match is None else str(match)
