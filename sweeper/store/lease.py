"""One driver at a time. The hold also carries the live figures that `status` shows."""

import hashlib
import json
import logging
import os
import socket
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import tenacity
from filelock import lock_descriptor

from sweeper.core.errors import InputError, RunError, Stopped
from sweeper.store.folder import Folder

log = logging.getLogger(__name__)

DIRECTORY = "lease"
BEAT_SECONDS = 3.0
LAPSE_SECONDS = 45.0
# A reader that tests the lock holds it for an instant, and must not be taken for the driver.
_TRIES = tenacity.Retrying(
    retry=tenacity.retry_if_not_result(bool),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_fixed(0.01),
)


class Vanished(RunError):
    def __init__(self, folder: Folder) -> None:
        super().__init__(
            f"{folder} was moved or deleted, so this driver stops. If it was moved, "
            "'sweeper run' with its new path resumes."
        )


class Lease:
    """Each driver creates the next numbered file, which only one of two rivals can do."""

    def __init__(self, folder: Folder) -> None:
        self.figures: dict[str, Any] = {}
        self._folder = folder
        self._done = threading.Event()
        self._released = False
        self._ending: str | None = None
        self._beats = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        number = self._wait_for_vacancy()
        self._name = f"{number + 1:08}.json"
        # The kernel drops this lock however the process dies, which a neighbour can see at once.
        self._lock, self._lock_path = tempfile.mkstemp(prefix="sweeper-", suffix=".lock")
        self._lock_name = Path(self._lock_path).name
        lock_descriptor(self._lock)
        try:
            self._folder.create(f"{DIRECTORY}/{self._name}", self._record())
            self.check()
            for name in _names(self._folder)[:-1]:
                self._folder.delete(f"{DIRECTORY}/{name}")
        except BaseException as error:
            self._unlock()
            if isinstance(error, FileExistsError | RunError):
                raise InputError(f"Another driver has just started on {self._folder}.") from None
            raise
        self._beats.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        stopped = isinstance(error, Stopped | KeyboardInterrupt | SystemExit)
        self._ending = "done" if error is None else "stopped" if stopped else "failed"
        self._done.set()
        self._beats.join(timeout=1)
        self._unlock(keep_file=not self._released)  # then the file tells that the driver is gone

    def check(self) -> None:
        if _names(self._folder)[-1:] > [self._name]:
            raise RunError(f"Another driver has taken over {self._folder}; this one stops.")
        if not self._is_ours():
            raise Vanished(self._folder)

    def _is_ours(self) -> bool:
        """A new run at the same path has a file of the same name, but another lock."""
        return _read(self._folder, self._name).get("lock") == self._lock_name

    def _wait_for_vacancy(self) -> int:
        number, first = _latest(self._folder)
        if number and not _has_ended(first) and not _is_locked(first):
            # On another host. Watching the file needs no agreement between the two clocks.
            log.info("%s is held by %s; waiting to see if it is alive.", self._folder, _who(first))
            age = min(max(0.0, time.time() - first.get("time", time.time())), LAPSE_SECONDS)
            deadline = time.monotonic() + max(LAPSE_SECONDS - age, 3 * BEAT_SECONDS)
            while (now := _latest(self._folder)) == (number, first):
                if time.monotonic() > deadline:
                    return number
                time.sleep(BEAT_SECONDS / 6)
            number, first = now
        if number and not _has_ended(first):
            raise InputError(f"{self._folder} is in use by a running driver ({_who(first)}).")
        if lock := _local_lock(first):
            with suppress(OSError):
                lock.unlink()
        return number

    def _keep_beating(self) -> None:
        while True:
            ended = self._done.wait(BEAT_SECONDS)
            with suppress(OSError):  # commits report an outage; a hold that is not renewed lapses
                if self._is_ours():  # or writing would bring a deleted folder back
                    name = f"{DIRECTORY}/{self._name}"
                    self._folder.write(name, self._record(ended), makes_folder=False)
                    self._released = ended
            if ended:
                return

    def _record(self, ended: bool = False) -> bytes:
        who = {"machine": _machine(self._lock_name), "pid": os.getpid(), "lock": self._lock_name}
        state = {"time": time.time(), "ended": ended, "how": self._ending, "figures": self.figures}
        return json.dumps(who | state).encode()

    def _unlock(self, keep_file: bool = False) -> None:
        if not keep_file:
            Path(self._lock_path).unlink(missing_ok=True)
        os.close(self._lock)


def live_figures(folder: Folder) -> dict[str, Any] | None:
    """What the running driver last reported, or None if there is none."""
    number, record = _latest(folder)
    if not number or _has_ended(record) or time.time() - record.get("time", 0) > LAPSE_SECONDS:
        return None
    figures: dict[str, Any] = record["figures"]
    return figures


def last_ending(folder: Folder) -> str | None:
    """How the last driver ended, if it lived to say: done, stopped or failed."""
    return _latest(folder)[1].get("how")


def _names(folder: Folder) -> list[str]:
    return [name for name in folder.names(DIRECTORY) if name.removesuffix(".json").isdigit()]


def _latest(folder: Folder) -> tuple[int, dict[str, Any]]:
    if not (names := _names(folder)):
        return 0, {}
    return int(names[-1].removesuffix(".json")), _read(folder, names[-1])


def _read(folder: Folder, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(f"{DIRECTORY}/{name}")))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _has_ended(record: dict[str, Any]) -> bool:
    return bool(record.get("ended")) or _is_locked(record) is False


def _is_locked(record: dict[str, Any]) -> bool | None:
    """None where the holder's lock cannot be seen from here."""
    if (lock := _local_lock(record)) is None:
        return None
    try:
        # Not with a FileLock, which would create a missing file and so report a live driver gone.
        with lock.open("r+b") as file:
            _TRIES(lock_descriptor, file.fileno(), blocking=False)
    except tenacity.RetryError:
        return True
    except OSError:
        return None
    return False


def _local_lock(record: dict[str, Any]) -> Path | None:
    """The holder's lock, if it is on this machine."""
    name = Path(str(record.get("lock"))).name
    is_here = record.get("machine") == _machine(name) and Path(name).match("sweeper-*.lock")
    return Path(tempfile.gettempdir(), name) if is_here else None


def _machine(salt: str) -> str:
    """Tells this host from others, without naming it in a folder that will be published."""
    return hashlib.sha256(f"{salt}{socket.gethostname()}".encode()).hexdigest()[:16]


def _who(record: dict[str, Any]) -> str:
    where = "this" if _local_lock(record) else "another"
    return f"process {record.get('pid', '?')} on {where} machine"
