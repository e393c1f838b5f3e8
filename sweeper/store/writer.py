"""The right to write to a run folder."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from sweeper.core.errors import InputError
from sweeper.store.folder import Folder, open_folder, reason, retrying
from sweeper.store.lease import Lease
from sweeper.store.manifest import Manifest, check_vacant, read_manifest
from sweeper.store.parts import AttemptLog, Snapshot

T = TypeVar("T")


@dataclass(frozen=True)
class Writer:
    folder: Folder
    lease: Lease
    retry_seconds: float
    stop: threading.Event

    def persist(self, action: Callable[[], T]) -> T:
        """Run an action on the folder, while it is still ours, until the store lets it through."""

        def guarded() -> T:
            self.lease.check()
            return action()

        return retrying(guarded, self.folder, self.retry_seconds, self.stop)

    def open_log(self) -> tuple[Snapshot, AttemptLog]:
        snapshot = self.persist(lambda: Snapshot(self.folder))
        log = AttemptLog(self.folder, snapshot)
        if not snapshot.is_whole:
            self.persist(lambda: log.repair(snapshot))
        self.persist(log.tidy)
        return snapshot, log


def inspect_folder(location: str) -> tuple[Folder, Manifest | None]:
    """The folder, and the manifest of the run in it. It changes nothing."""
    try:
        folder = open_folder(location)
        manifest = read_manifest(folder)
        if manifest is None:
            check_vacant(folder)
    except OSError as error:
        raise InputError(f"Cannot use {location}: {reason(error)}.") from None
    return folder, manifest


@contextmanager
def writing(
    folder: Folder, seen: Manifest | None, retry_seconds: float, stop: threading.Event
) -> Iterator[Writer]:
    """`seen` is the manifest that the job was checked against."""
    with ExitStack() as stack:
        try:
            lease = stack.enter_context(Lease(folder))
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {reason(error)}.") from None
        if read_manifest(folder) != seen:
            raise InputError(f"Another driver has just changed {folder}. Run the command again.")
        yield Writer(folder, lease, retry_seconds, stop)
