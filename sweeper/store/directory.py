"""The one way to open a run for writing: look at the folder, then take hold of it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sweeper.core.errors import InputError
from sweeper.store import lease
from sweeper.store.attempt_log import DAMAGED
from sweeper.store.file_names import ATTEMPTS, TASKS
from sweeper.store.folder import Folder, LocalFolder, describe_error, open_folder
from sweeper.store.manifest import MANIFEST, Manifest
from sweeper.store.reader import NEXT_PAIRS, PAIRS, read_manifest, read_run
from sweeper.store.study import refuse_a_study
from sweeper.store.writer import Writer


class RunDirectory:
    """The folder that a run goes to. Opening it changes nothing, so a job can be checked first."""

    def __init__(self, location: str, kind: str) -> None:
        self.location, self._kind = location, kind
        try:
            self.folder = folder = open_folder(location)
            self._seen = read_manifest(folder)
            self.stored = read_run(folder)
            if self.stored is None:
                _check_vacant(folder)
        except OSError as error:
            raise InputError(f"Cannot use {location}: {describe_error(error)}.") from None
        if self.manifest is not None and (other := self.manifest.kind) != kind:
            raise InputError(
                f"{folder} holds a run of another kind: {other}. Choose another --out."
            )

    @property
    def manifest(self) -> Manifest | None:
        return self.stored.manifest if self.stored else None

    @contextmanager
    def open_for_writing(self, retry_seconds: float, stop: threading.Event) -> Iterator[Writer]:
        """Take the folder's lease for the length of the block."""
        folder = self.folder
        with ExitStack() as stack:
            try:
                hold = stack.enter_context(lease.Lease(folder))
            except OSError as error:
                raise InputError(f"Cannot write to {folder}: {describe_error(error)}.") from None
            if read_manifest(folder) != self._seen:
                raise InputError(
                    f"Another driver has just changed {folder}. Run the command again."
                )
            yield Writer(folder, self._kind, self.stored, hold, retry_seconds, stop)


def _check_vacant(folder: Folder) -> None:
    """Refuse a folder without a manifest in which a new run would overwrite or adopt files."""
    refuse_a_study(folder)
    names = folder.names()
    if folder.names(ATTEMPTS) or (PAIRS in names and lease.DIRECTORY not in names):
        raise InputError(
            f"{folder} holds {PAIRS} or {ATTEMPTS}/, but no {MANIFEST}. Choose another --out."
        )


def find_owning_run(directory: Folder, name: str) -> Folder | None:
    """Find the run folder, if any, to whose own files one of this name would belong."""
    path = directory.path.resolve() if isinstance(directory, LocalFolder) else directory
    parent, _, inner = str(path).rpartition("/")
    inside = inner.lower() in (ATTEMPTS, TASKS, lease.DIRECTORY, DAMAGED)
    if inside and not parent.endswith(":/") and _holds_a_run(above := open_folder(parent)):
        return above
    is_reserved = name.lower() in (MANIFEST, PAIRS, NEXT_PAIRS)
    return directory if is_reserved and _holds_a_run(directory) else None


def _holds_a_run(folder: Folder) -> bool:
    return MANIFEST in folder.names() and b'"format_version"' in folder.read(MANIFEST)
