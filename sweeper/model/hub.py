"""Copes with a hub or a network mount that stalls or fails for a while."""

import errno
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar
from urllib.parse import quote

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from sweeper.core.errors import InputError, first_line
from sweeper.core.privacy import is_local
from sweeper.engines.patching import patch_attributes

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

PAUSES = (1, 3, 10)
"""Seconds between tries."""
_FIRST_WAIT_SECONDS = 4
_LATER_WAIT_SECONDS = 10  # once the cache has not been enough
_PROBE_EVERY_SECONDS = 300
_MOUNT_ERRORS = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EHOSTUNREACH)
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_BAD_DISK = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EIO)
_BUSY = (408, 429, 500, 502, 503, 504)


class _HubStatus:
    """Whether the hub answers. Its client would wait for ever, even for files in the cache."""

    def __init__(self) -> None:
        self._fault: Exception | None = None
        self._probed_at, self._wait = -math.inf, _FIRST_WAIT_SECONDS

    def check(self, file: str) -> Exception | None:
        """Return why the hub is no use just now, or None, as a request for this file shows."""
        if time.monotonic() > self._probed_at + _PROBE_EVERY_SECONDS:
            was_well, self._fault = self._fault is None, self._probe(file)
            self._probed_at = time.monotonic()
            if self._fault and was_well:
                log.warning("%s Using the files in the cache.", self.describe())
        return self._fault

    def forget(self) -> None:
        """Make the next check ask the hub again, and wait longer for it."""
        self._probed_at, self._wait = -math.inf, _LATER_WAIT_SECONDS

    def describe(self) -> str:
        return f"The hub does not answer ({first_line(self._fault or Exception())})."

    def _probe(self, file: str) -> Exception | None:
        url = f"{constants.ENDPOINT}/{quote(file)}"
        try:
            answer = get_session().head(url, headers=build_hf_headers(), timeout=self._wait)
        except Exception as error:  # each version of the client has its own kinds
            return error
        status = answer.status_code
        return ConnectionError(f"status {status}") if status in _BUSY else None


HUB = _HubStatus()


@contextmanager
def fall_back_to_cache(name: str, is_dataset: bool = False) -> Iterator[bool]:
    """Keep to the cache if `name` is on a hub that does not answer. Yields whether that is so."""
    # Files have a far higher rate limit than pages and the API. Any answer will do, a 404 too.
    file = (
        f"datasets/{name}/resolve/main/README.md"
        if is_dataset
        else f"{name}/resolve/main/config.json"
    )
    if is_local(name) or constants.HF_HUB_OFFLINE or not (fault := HUB.check(file)):
        yield False
        return
    try:
        with patch_attributes([(constants, "HF_HUB_OFFLINE", True)]):
            yield True
    except InputError as error:
        raise InputError(
            f"{HUB.describe()} {error} On a machine with a network and the same cache, "
            "'sweeper fetch' downloads all that a job needs."
        ) from fault


def is_transient(error: BaseException) -> bool:
    """Tell whether an error, or what led to it, may be gone in a moment."""
    for cause in _iter_causes(error):
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return False
        if isinstance(cause, errors.HfHubHTTPError):
            return cause.response.status_code in _BUSY
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if kinds & {"TransportError", "ConnectionError", "TimeoutError"}:
            return True
        if _get_errno(cause) in _MOUNT_ERRORS:
            return True
    return False


def explain_disk_error(error: BaseException) -> str | None:
    """Describe a full or unreadable disk behind an error, whatever the libraries made of it."""
    for cause in _iter_causes(error):
        if (number := _get_errno(cause)) in (*_FULL_DISK, *_BAD_DISK):
            why = getattr(cause, "strerror", None) or os.strerror(number)
            where = f" at {path}" if (path := getattr(cause, "filename", None)) else ""
            if number in _FULL_DISK:
                return f"the disk is full{where} ({why}). Free some space, or set HF_HUB_CACHE to another."
            return f"the disk cannot be read or written{where} ({why})."
    return None


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _get_errno(error: BaseException) -> int:
    # safetensors and the hub's Rust client give the number in their text alone.
    in_text = re.search(r"\(os error (\d+)\)", str(error))
    return getattr(error, "errno", None) or (int(in_text[1]) if in_text else 0)


def retry_transient(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that it is tried again after a transient error."""

    # Not tenacity: a GPU host loads models with only torch and transformers installed.
    @wraps(function)
    def retrying(*arguments: P.args, **keywords: P.kwargs) -> T:
        for pause in PAUSES:
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                if not is_transient(error):
                    raise
                log.warning("Trying again in %g s. %s", pause, error)
            time.sleep(pause)
            HUB.forget()
        return function(*arguments, **keywords)

    return retrying
