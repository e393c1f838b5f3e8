"""Reading the text files that people save, and showing arbitrary tokens as harmless text."""

import codecs
import re
from pathlib import Path

from sweeper.core.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NAMED = {" ": "␣", "\n": "\\n", "\t": "\\t", "\r": "\\r", "\\": "\\\\", "\ufffd": "\\ufffd"}


def check_file(path: Path, limit: int) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if size > limit:
        raise InputError(f"{path} has {size:,} bytes; the limit is {limit:,}.")


def read_text(path: Path, limit: int) -> str:
    """UTF-16 or -32 by its mark, else UTF-8, else Windows-1252; with CRLF read as LF.

    The order is fixed, because a statistical guess that goes wrong changes token ids in silence.
    """
    check_file(path, limit)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    marked = [name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)]
    for encoding in marked[:1] or ("utf-8", "cp1252"):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            outside = re.sub(r"[\x00-\x7f]+", "", data.decode("utf-8", "replace"))
            if 2 * outside.count("\ufffd") < len(outside):
                break  # damaged UTF-8, which Windows-1252 would turn into nonsense
            continue
        if text[:1000].count("\0") * 4 <= len(text[:1000]):
            # csv.writer on Windows doubles the CR, and then does so on the first line too.
            doubled = text.partition("\n")[0].endswith("\r\r")
            text = text.replace("\r\r\n" if doubled else "\r\n", "\n").replace("\r\n", "\n")
            return text if "\n" in text else text.replace("\r", "\n")
    raise InputError(
        f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte order mark. "
        "Save it as UTF-8."
    )


def visible(text: str, *, spaces: bool = True) -> str:
    """Spell out whitespace, control characters and broken bytes."""
    return "".join(
        character
        if character == " " and not spaces
        else _NAMED.get(character)
        or (character if character.isprintable() else character.encode("unicode_escape").decode())
        for character in text
    )
