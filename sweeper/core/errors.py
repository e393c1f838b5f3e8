"""The two ways in which a command ends badly without it being a bug."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's input is wrong. The command line prints the message and exits with 2."""


class RunError(RuntimeError):
    """The run cannot go on; what was stored is safe. The command line exits with 1."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to a mistyped word, or else all of them."""
    options = list(choices)
    nearest = difflib.get_close_matches(word.lower(), options, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
