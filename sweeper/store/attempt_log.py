"""Writing the log of attempts: numbered Parquet parts, merged as they gather."""

import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import polars as pl

from sweeper.store.columns import digest, to_parquet
from sweeper.store.file_names import ATTEMPTS, Part
from sweeper.store.snapshot import Snapshot

log = logging.getLogger(__name__)

DAMAGED = "damaged"
MERGE_AT = 64  # parts of one size
_MERGE_BYTES = 32 << 20


class AttemptLog:
    """Appends to the log. Each method can be called again after it fails part of the way."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._run, self._folder = snapshot.run, snapshot.run.folder
        self._last_commit = snapshot.last_commit
        self._sizes = {part: len(data) for part, data in snapshot.contents.items()}
        self._leftovers = list(snapshot.superseded)

    def repair(self, snapshot: Snapshot) -> None:
        """Set damaged parts aside, and rewrite the log without what was built on them."""
        for part in snapshot.damaged:
            aside = part.name.replace(ATTEMPTS, DAMAGED) + ".damaged"
            self._folder.write(aside, self._folder.read(part.name))
            log.warning("Set aside as %s/%s. Its work will be redone.", self._folder, aside)
        old = [*snapshot.contents, *snapshot.damaged]
        self._sizes = dict([self._write(snapshot.read_intact_rows(), 0, self._last_commit + 1)])
        self._last_commit += 1
        self._leftovers += old

    def append(self, frame: pl.DataFrame) -> None:
        commit = self._last_commit + 1
        self._sizes.update([self._write(frame, commit, commit)])
        self._last_commit = commit

    def tidy(self) -> None:
        """Merge small parts, so that a run of days still opens at once."""
        with ThreadPoolExecutor(16) as pool:  # the replicas wait, and an object store is slow
            while self._merge_newest(pool):
                pass
            list(pool.map(self._folder.delete, [part.name for part in self._leftovers]))
        self._leftovers = []

    def _merge_newest(self, pool: ThreadPoolExecutor) -> bool:
        newest = list(islice(reversed(self._sizes), MERGE_AT))[::-1]
        alike = len(newest) == MERGE_AT and len({_find_tier(part) for part in newest}) == 1
        if not alike or sum(self._sizes[part] for part in newest) > _MERGE_BYTES:
            return False
        try:
            contents = list(pool.map(self._folder.read, [part.name for part in newest]))
        except FileNotFoundError:
            contents = []
        if [digest(data) for data in contents] != [part.digest for part in newest]:
            return False  # the next resume sets the damage aside
        frame = pl.concat(map(self._run.read_attempts, newest, contents), rechunk=True)
        self._sizes.update([self._write(frame, newest[0].first, newest[-1].last)])
        self._leftovers += newest
        for part in newest:
            del self._sizes[part]
        return True

    def _write(self, frame: pl.DataFrame, first: int, last: int) -> tuple[Part, int]:
        data = to_parquet(frame)
        part = Part(first, last, self._run.manifest.run_id, digest(data))
        self._folder.write(part.name, data)
        return part, len(data)


def _find_tier(part: Part) -> int:
    span, tier = part.last - part.first + 1, 0
    while span >= MERGE_AT:
        span, tier = span // MERGE_AT, tier + 1
    return tier
