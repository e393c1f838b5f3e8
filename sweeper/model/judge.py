"""Calls the user's test of a reply."""

import inspect
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sweeper.config.job import Job
from sweeper.core.errors import InputError, JudgeError, RunError
from sweeper.core.user_code import find_function, hash_source, import_for_key

_LARGEST = 1e30  # a margin has to fit in float32


@dataclass(frozen=True)
class Judge:
    """One that was given by name travels to a replica as that name, and is imported there."""

    name: str
    source_hash: str
    search_path: str | None
    given: Callable[..., Any] | None

    @classmethod
    def load(cls, job: Job) -> "Judge | None":
        if (name := job.goal.judge_name) is None:
            return None
        search_path = job.search_path and os.path.abspath(os.path.expanduser(job.search_path))
        given = job.goal.judge if callable(job.goal.judge) else None
        function = import_for_key("goal.judge", name, search_path) if given is None else given
        try:
            inspect.signature(function).bind("", {})
        except (TypeError, ValueError):
            raise InputError(
                f"goal.judge: '{name}' should be a function of two arguments, (text, row)."
            ) from None
        return cls(name, hash_source(function), search_path, given)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}

    @cached_property
    def _function(self) -> Callable[..., Any]:
        if self.given is not None:
            return self.given
        function = find_function(self.name, self.search_path)
        if hash_source(function) != self.source_hash:
            raise RunError(f"the source of the judge {self.name} has changed since the run began")
        return function

    def rate(self, text: str, row: dict[str, Any]) -> float:
        """True and a match are 1, and false and None are 0."""
        function = self._function
        try:
            verdict = function(text, row)
        except SystemExit as ending:  # it would end the replica
            raise JudgeError(f"the judge {self.name} called exit({ending.code!r})") from None
        except Exception as error:
            raise JudgeError(
                f"the judge {self.name} raised {type(error).__name__}: {error}"
            ) from error
        if verdict is None or isinstance(verdict, re.Match):
            return float(verdict is not None)
        if not hasattr(verdict, "__float__") or math.isnan(score := float(verdict)):
            raise JudgeError(
                f"the judge {self.name} should return a number, true or false; got {verdict!r:.60}"
            )
        return max(-_LARGEST, min(score, _LARGEST))
