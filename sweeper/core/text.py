"""Showing arbitrary tokens as harmless text."""

FORMULA = r"('*\s*[=+\-@]|'*[\t\r])"
"""How a cell starts that a spreadsheet would run, or that an apostrophe already guards."""
_NAMED = {" ": "␣", "\n": "\\n", "\t": "\\t", "\r": "\\r", "\\": "\\\\", "\ufffd": "\\ufffd"}


def visible(text: str, *, spaces: bool = True) -> str:
    """Spell out whitespace, control characters and broken bytes."""
    return "".join(
        character
        if character == " " and not spaces
        else _NAMED.get(character)
        or (character if character.isprintable() else character.encode("unicode_escape").decode())
        for character in text
    )
