"""Showing arbitrary tokens, and long lists, as short and harmless text."""

from collections.abc import Sequence
from typing import Self

FORMULA = r"('*\s*[=+\-@]|'*[\t\r])"
"""How a cell starts that a spreadsheet would run, or that an apostrophe already guards."""
_LISTED = 8
_NAMED = {" ": "␣", "\n": "\\n", "\t": "\\t", "\r": "\\r", "\\": "\\\\", "\ufffd": "\\ufffd"}


class Exact(str):
    """Text as it is shown, such as with ␣ for a space. Copying it gives the `exact` text."""

    exact: str

    def __new__(cls, shown: str, exact: str) -> Self:
        text = super().__new__(cls, shown)
        text.exact = exact
        return text


def make_visible(text: str, *, spaces: bool = True) -> str:
    """Spell out whitespace, control characters and broken bytes."""
    return "".join(
        character
        if character == " " and not spaces
        else _NAMED.get(character)
        or (character if character.isprintable() else character.encode("unicode_escape").decode())
        for character in text
    )


def format_count(count: int, noun: str) -> str:
    """A number with its noun, in the plural unless it is 1."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def format_list(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more


def format_rows(rows: Sequence[int]) -> str:
    """As a message about a file counts them, from 1."""
    return f"row{'s' * (len(rows) > 1)} {format_list([row + 1 for row in rows])}"
