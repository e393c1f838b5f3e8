"""The lease that lets one driver at a time write a run. It carries the figures of `status` too."""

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
_retry_briefly = tenacity.Retrying(
    retry=tenacity.retry_if_not_result(bool),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_fixed(0.01),
)


class RunFolderGone(RunError):
    """The run's folder was moved or deleted under its driver."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(
            f"{folder} was moved or deleted, so this driver stops. If it was moved, "
            "'sweeper run' with its new path resumes."
        )


class Lease:
    """A driver's exclusive hold on a run folder, renewed by a heartbeat.

    Each driver creates the next numbered file, which only one of two rivals can do.
    """

    def __init__(self, folder: Folder) -> None:
        self.figures: dict[str, Any] = {}
        self._folder = folder
        self._done = threading.Event()
        self._released = False
        self._ending: str | None = None
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def __enter__(self) -> Self:
        number = self._wait_for_vacancy()
        self._name = f"{number + 1:08}.json"
        # The kernel drops this lock however the process dies, which a neighbour can see at once.
        self._lock, self._lock_path = tempfile.mkstemp(prefix="sweeper-", suffix=".lock")
        self._lock_name = Path(self._lock_path).name
        lock_descriptor(self._lock)
        try:
            self._folder.create(f"{DIRECTORY}/{self._name}", self._serialise())
            self.check()
            for name in _list_records(self._folder)[:-1]:
                self._folder.delete(f"{DIRECTORY}/{name}")
        except BaseException as error:
            self._unlock()
            if isinstance(error, FileExistsError | RunError):
                raise InputError(f"Another driver has just started on {self._folder}.") from None
            raise
        self._heartbeat_thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        stopped = isinstance(error, Stopped | KeyboardInterrupt | SystemExit)
        self._ending = "done" if error is None else "stopped" if stopped else "failed"
        self._done.set()
        self._heartbeat_thread.join(timeout=1)
        self._unlock(keep_file=not self._released)  # then the file tells that the driver is gone

    def check(self) -> None:
        """Raise if another driver has taken over, or the folder is gone."""
        if _list_records(self._folder)[-1:] > [self._name]:
            raise RunError(f"Another driver has taken over {self._folder}; this one stops.")
        if not self._is_ours():
            raise RunFolderGone(self._folder)

    def _is_ours(self) -> bool:
        """Tell our record from that of a new run at the same path, which names another lock."""
        return _read_record(self._folder, self._name).get("lock") == self._lock_name

    def _wait_for_vacancy(self) -> int:
        """Return the last lease's number once it has ended or lapsed; refuse if it is alive."""
        number, record = _read_latest(self._folder)
        if number and not _has_ended(record) and not _is_locked(record):
            # On another host. Watching the file needs no agreement between the two clocks.
            holder = _describe_holder(record)
            log.info("%s is held by %s; waiting to see if it is alive.", self._folder, holder)
            age = min(max(0.0, time.time() - record.get("time", time.time())), LAPSE_SECONDS)
            deadline = time.monotonic() + max(LAPSE_SECONDS - age, 3 * BEAT_SECONDS)
            while (latest := _read_latest(self._folder)) == (number, record):
                if time.monotonic() > deadline:
                    return number
                time.sleep(BEAT_SECONDS / 6)
            number, record = latest
        if number and not _has_ended(record):
            holder = _describe_holder(record)
            raise InputError(f"{self._folder} is in use by a running driver ({holder}).")
        if lock := _find_local_lock(record):
            with suppress(OSError):
                lock.unlink()
        return number

    def _send_heartbeats(self) -> None:
        while True:
            ended = self._done.wait(BEAT_SECONDS)
            with suppress(OSError):  # commits report an outage; a hold that is not renewed lapses
                if self._is_ours():  # or writing would bring a deleted folder back
                    name = f"{DIRECTORY}/{self._name}"
                    self._folder.write(name, self._serialise(ended), makes_folder=False)
                    self._released = ended
            if ended:
                return

    def _serialise(self, ended: bool = False) -> bytes:
        who = {"machine": _hash_host(self._lock_name), "pid": os.getpid(), "lock": self._lock_name}
        state = {"time": time.time(), "ended": ended, "how": self._ending, "figures": self.figures}
        return json.dumps(who | state).encode()

    def _unlock(self, keep_file: bool = False) -> None:
        if not keep_file:
            Path(self._lock_path).unlink(missing_ok=True)
        os.close(self._lock)


def read_live_figures(folder: Folder) -> dict[str, Any] | None:
    """Return what the running driver last reported, or None if there is no driver."""
    number, record = _read_latest(folder)
    if not number or _has_ended(record) or time.time() - record.get("time", 0) > LAPSE_SECONDS:
        return None
    figures: dict[str, Any] = record["figures"]
    return figures


def read_last_ending(folder: Folder) -> str | None:
    """Return how the last driver ended, if it lived to say: done, stopped or failed."""
    return _read_latest(folder)[1].get("how")


def _list_records(folder: Folder) -> list[str]:
    return [name for name in folder.names(DIRECTORY) if name.removesuffix(".json").isdigit()]


def _read_latest(folder: Folder) -> tuple[int, dict[str, Any]]:
    if not (names := _list_records(folder)):
        return 0, {}
    return int(names[-1].removesuffix(".json")), _read_record(folder, names[-1])


def _read_record(folder: Folder, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(f"{DIRECTORY}/{name}")))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _has_ended(record: dict[str, Any]) -> bool:
    return bool(record.get("ended")) or _is_locked(record) is False


def _is_locked(record: dict[str, Any]) -> bool | None:
    """Tell whether the holder still has its lock; None if that cannot be seen from here."""
    if (lock := _find_local_lock(record)) is None:
        return None
    try:
        # Not with a FileLock, which would create a missing file and so report a live driver gone.
        with lock.open("r+b") as file:
            _retry_briefly(lock_descriptor, file.fileno(), blocking=False)
    except tenacity.RetryError:
        return True
    except OSError:
        return None
    return False


def _find_local_lock(record: dict[str, Any]) -> Path | None:
    """Return the path of the holder's lock, if it is on this machine."""
    name = Path(str(record.get("lock"))).name
    is_here = record.get("machine") == _hash_host(name) and Path(name).match("sweeper-*.lock")
    return Path(tempfile.gettempdir(), name) if is_here else None


def _hash_host(salt: str) -> str:
    """Identify this host, without naming it in a folder that will be published."""
    return hashlib.sha256(f"{salt}{socket.gethostname()}".encode()).hexdigest()[:16]


def _describe_holder(record: dict[str, Any]) -> str:
    where = "this" if _find_local_lock(record) else "another"
    return f"process {record.get('pid', '?')} on {where} machine"
