"""The ways in which a command or a task ends badly without it being a bug of ours."""

import difflib
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sweeper.core.privacy import redact

_FRAMES_KEPT = 20
_CHARACTERS_KEPT = 8000


class InputError(ValueError):
    """The user's input is wrong. The command line prints the message and exits with 2."""


class RunError(RuntimeError):
    """The run cannot go on; what was stored is safe. The command line exits with 1."""


class JudgeError(RunError):
    """The user's judge could not rate a reply."""


class Stopped(RunError):
    """The driver was told to stop."""


@dataclass(frozen=True)
class Failure:
    """What went wrong in one task, as text that can travel, be stored and be published."""

    message: str
    traceback: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", _storable(self.message))
        object.__setattr__(self, "traceback", self.traceback and _storable(self.traceback))

    @classmethod
    def of(cls, error: BaseException) -> Self:
        lines = traceback.format_exception(error, limit=-_FRAMES_KEPT)
        return cls(f"{type(error).__name__}: {error}", "".join(lines))

    def as_error(self, lead: str) -> RunError:
        error = RunError(f"{lead}: {self.message}")
        if self.traceback:
            error.add_note(self.traceback)
        return error


def _storable(text: str) -> str:
    text, half = redact(text), _CHARACTERS_KEPT // 2
    text = text if len(text) <= _CHARACTERS_KEPT else f"{text[:half]} [...] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode().rstrip()


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to a mistyped word, or else all of them."""
    options = list(choices)
    nearest = difflib.get_close_matches(word.lower(), options, n=1, cutoff=0.7)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
