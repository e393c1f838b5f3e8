"""The one way to write to a run: look at its folder, take hold of it, then save."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from sweeper.core.errors import InputError
from sweeper.store import lease, migrations
from sweeper.store.attempt_log import DAMAGED, AttemptLog, Snapshot
from sweeper.store.columns import digest
from sweeper.store.file_names import ATTEMPTS, BANK, TASKS
from sweeper.store.folder import Folder, LocalFolder, describe_error, open_folder, retry_action
from sweeper.store.kinds import KINDS
from sweeper.store.lease import Lease, RunFolderGone
from sweeper.store.local_paths import remember_paths
from sweeper.store.manifest import MANIFEST, Manifest
from sweeper.store.reader import NEXT_PAIRS, PAIRS, StoredRun, read_manifest, read_run
from sweeper.store.study import refuse_a_study

T = TypeVar("T")


@dataclass
class Writer:
    """Saves a run's manifest and pairs, and retries what the store refuses."""

    folder: Folder
    kind: str
    stored: StoredRun | None
    """None until a new run is saved."""
    lease: Lease
    retry_seconds: float
    stop: threading.Event

    @property
    def run(self) -> StoredRun:
        assert self.stored is not None, "a run is saved before it is written to"
        return self.stored

    def persist(self, action: Callable[[], T]) -> T:
        """Run an action on the folder, while it is still ours, until the store lets it through."""

        def guarded() -> T:
            self.lease.check()
            if self.stored is not None and MANIFEST not in self.folder.names():
                raise RunFolderGone(self.folder)
            return action()

        return retry_action(guarded, self.folder, self.retry_seconds, self.stop)

    def save(self, fields: Mapping[str, Any], pairs: bytes | None = None) -> None:
        """Create the run, or change these fields of its manifest and bring it up to today's format."""
        if pairs is not None:
            fields = {**fields, "pairs_digest": digest(pairs)}
        if (old := self.stored) is None:
            manifest = Manifest.create(self.kind, fields)
        else:
            paths = old.manifest.local_paths | fields.get("local_paths", {})
            manifest = self.persist(lambda: migrations.upgrade(self.folder, old.manifest))
            manifest = manifest.update({**fields, "local_paths": paths})
        self.persist(self._put_pairs_in_place)  # a driver may have been killed in between
        if old is None or manifest != old.manifest:
            self.persist(lambda: self._write(manifest, pairs))
        self.stored = StoredRun(self.folder, manifest, pairs or (old.pairs_file if old else b""))
        self.persist(self._put_pairs_in_place)

    def open_log(self) -> tuple[Snapshot, AttemptLog]:
        snapshot = self.persist(lambda: Snapshot(self.run))
        snapshot.warn_of_faults()
        log = AttemptLog(snapshot)
        if not snapshot.is_whole:
            self.persist(lambda: log.repair(snapshot))
        self.persist(log.tidy)
        return snapshot, log

    def _write(self, manifest: Manifest, pairs: bytes | None) -> None:
        if pairs is not None:
            self.folder.write(PAIRS if self.stored is None else NEXT_PAIRS, pairs)
        remember_paths(manifest.run_id or "", manifest.local_paths)
        self.folder.write(MANIFEST, json.dumps(manifest.to_json(), indent=2).encode() + b"\n")

    def _put_pairs_in_place(self) -> None:
        if self.stored is not None and NEXT_PAIRS in self.folder.names():
            self.folder.write(PAIRS, self.stored.pairs_file)
            self.folder.delete(NEXT_PAIRS)


class RunDirectory:
    """The folder that a run goes to. Opening it changes nothing, so a job can be checked first."""

    def __init__(self, location: str, kind: str) -> None:
        assert kind in KINDS, f"the kind '{kind}' needs a line in store/kinds.py"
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
                hold = stack.enter_context(Lease(folder))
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
    is_reserved = name.lower() in (MANIFEST, PAIRS, NEXT_PAIRS, BANK)
    return directory if is_reserved and _holds_a_run(directory) else None


def _holds_a_run(folder: Folder) -> bool:
    return MANIFEST in folder.names() and b'"format_version"' in folder.read(MANIFEST)
