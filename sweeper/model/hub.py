"""Getting at files on a hub or a network mount, either of which can stall or fail for a while."""

import errno
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar
from unittest.mock import patch

from huggingface_hub import constants, errors, get_session

from sweeper.core.errors import InputError, first_line

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

PAUSES = (1, 3, 10)
"""Seconds between tries."""
_FIRST_WAIT_SECONDS = 4
_LATER_WAIT_SECONDS = 10  # once the cache has not been enough
_ASK_AGAIN_SECONDS = 300
_MOUNT_ERRORS = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EHOSTUNREACH)
_BUSY = (408, 429, 500, 502, 503, 504)


class _Hub:
    """Its client would wait for ever on a host that never answers, even for files that it has."""

    def __init__(self) -> None:
        self._fault: Exception | None = None
        self._asked_at, self._wait = -math.inf, _FIRST_WAIT_SECONDS

    def fault(self) -> Exception | None:
        if time.monotonic() > self._asked_at + _ASK_AGAIN_SECONDS:
            was_well, self._fault = self._fault is None, self._ask()
            self._asked_at = time.monotonic()
            if self._fault and was_well:
                log.warning("%s Using the files in the cache.", self.in_words())
        return self._fault

    def forget(self) -> None:
        self._asked_at, self._wait = -math.inf, _LATER_WAIT_SECONDS

    def in_words(self) -> str:
        return f"The hub does not answer ({first_line(self._fault or Exception())})."

    def _ask(self) -> Exception | None:
        try:
            status = get_session().head(constants.ENDPOINT, timeout=self._wait).status_code
        except Exception as error:  # each version of the client has its own kinds
            return error
        return ConnectionError(f"status {status}") if status in _BUSY else None


HUB = _Hub()


@contextmanager
def hub_or_cache(name: str) -> Iterator[bool]:
    """Keeps to the cache if `name` is on a hub that does not answer. Gives whether that is so."""
    is_local = name.startswith(("/", ".", "~")) or Path(name).is_dir()
    if is_local or constants.HF_HUB_OFFLINE or not HUB.fault():
        yield False
        return
    try:
        with patch.object(constants, "HF_HUB_OFFLINE", True):
            yield True
    except InputError as error:
        raise InputError(
            f"{HUB.in_words()} {error} On a machine with a network and the same cache, "
            "'sweeper fetch' downloads all that a job needs."
        ) from HUB.fault()


def is_passing(error: BaseException | None) -> bool:
    """Whether it, or what led to it, may be gone in a moment."""
    while error is not None and not isinstance(error, errors.OfflineModeIsEnabled):
        if isinstance(error, errors.HfHubHTTPError):
            return error.response.status_code in _BUSY
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if kinds & {"TransportError", "ConnectionError", "TimeoutError"}:
            return True
        # safetensors gives the number in its text alone.
        numbers = (f"(os error {number})" in str(error) for number in _MOUNT_ERRORS)
        if getattr(error, "errno", None) in _MOUNT_ERRORS or any(numbers):
            return True
        error = error.__cause__ or error.__context__
    return False


def retried(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def retrying(*arguments: P.args, **keywords: P.kwargs) -> T:
        for pause in PAUSES:
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                if not is_passing(error):
                    raise
                log.warning("Trying again in %g s. %s", pause, error)
            time.sleep(pause)
            HUB.forget()
        return function(*arguments, **keywords)

    return retrying
