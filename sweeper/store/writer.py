"""Writes to a run folder, for as long as this process holds its lease."""

import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sweeper.store import local_paths, migrations
from sweeper.store.attempt_log import AttemptLog
from sweeper.store.columns import digest
from sweeper.store.folder import Folder, retry_action
from sweeper.store.lease import Lease, RunFolderGone
from sweeper.store.manifest import MANIFEST, Manifest
from sweeper.store.reader import NEXT_PAIRS, PAIRS, StoredRun
from sweeper.store.snapshot import Snapshot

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
        local_paths.remember_paths(manifest.run_id or "", manifest.local_paths)
        self.folder.write(MANIFEST, json.dumps(manifest.to_json(), indent=2).encode() + b"\n")

    def _put_pairs_in_place(self) -> None:
        if self.stored is not None and NEXT_PAIRS in self.folder.names():
            self.folder.write(PAIRS, self.stored.pairs_file)
            self.folder.delete(NEXT_PAIRS)
