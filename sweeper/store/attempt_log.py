"""The log of attempts: numbered Parquet parts, read as a snapshot and merged as they gather."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import polars as pl

from sweeper.core.errors import RunError
from sweeper.store.columns import ATTEMPT_COLUMNS, digest, to_parquet
from sweeper.store.file_names import ATTEMPTS, Part, list_parts, split_superseded
from sweeper.store.migrations import WITHDRAWN, find_attempt_levels
from sweeper.store.reader import StoredRun

log = logging.getLogger(__name__)


_BROKEN = -2
"""The level of an attempt that repeats another, or whose forerunner is missing."""
_PLACE = pl.int_range(pl.len(), dtype=pl.UInt32).over("order")

DAMAGED = "damaged"
MERGE_AT = 64  # parts of one size
_MERGE_BYTES = 32 << 20


class Snapshot:
    """The attempts that were stored at one moment, kept compressed until columns are asked for."""

    def __init__(self, run: StoredRun) -> None:
        self.run = run
        foreign: set[Part] = set()
        while True:
            self._read(foreign)
            # Copies of one run share its id, but can each have grown by other pairs.
            if not (more := {part for part in self.contents if self._has_other_pairs(part)}):
                break
            foreign |= more
        self._levels = self._find_levels()

    @property
    def is_whole(self) -> bool:
        return not self.damaged and _BROKEN not in self._levels

    def warn_of_faults(self) -> None:
        self.run.warn_of_strangers(self.strangers)
        for part in self.damaged:
            folder = self.run.folder
            log.warning("%s/%s is damaged; the attempts in it do not count.", folder, part.name)

    def frame(
        self, columns: Sequence[str] = (), keep: pl.Series | None = None, levels: int | None = None
    ) -> pl.DataFrame:
        """Read the rows that count, with their `level`, in the order of writing.

        `keep` says for each `order` whether it is wanted, and `levels` how many budgets are.
        """
        return pl.concat(self.frames(columns, keep, levels))

    def frames(
        self, columns: Sequence[str] = (), keep: pl.Series | None = None, levels: int | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield the same rows a part at a time.

        Whole, a large run's would fill the driver's memory.
        """
        levels = levels or len(self.run.manifest.budgets)
        return self._read_parts(columns, self._levels.is_between(0, levels - 1), keep)

    def count_withdrawn_tokens(self) -> int:
        parts = self._read_parts(["model_tokens"], self._levels == WITHDRAWN)
        return sum(int(part["model_tokens"].sum()) for part in parts)

    def read_intact_rows(self) -> pl.DataFrame:
        return pl.concat(self._read_parts((), self._levels != _BROKEN)).drop("level")

    def _read_parts(
        self, columns: Sequence[str], wanted: pl.Series, keep: pl.Series | None = None
    ) -> Iterator[pl.DataFrame]:
        empty, start = pl.DataFrame(schema={**ATTEMPT_COLUMNS, "level": pl.Int16}), 0
        yield empty.select(*(columns or ATTEMPT_COLUMNS), "level")
        for part, data in self.contents.items() if wanted.any() else ():
            frame = self.run.read_attempts(part, data, columns)
            span = slice(start, start := start + frame.height)
            frame = frame.with_columns(level=self._levels[span])
            chosen = wanted[span] if keep is None else wanted[span] & keep.gather(frame["order"])
            yield frame if chosen.all() else frame.filter(chosen)

    def _read(self, foreign: set[Part]) -> None:
        folder = self.run.folder

        def listing() -> tuple[list[Part], list[Part], list[Part]]:
            parts = list_parts(folder)
            ours = {part for part in parts if self.run.owns(part)} - foreign
            strangers = [part for part in parts if part not in ours]
            return *split_superseded(part for part in parts if part in ours), strangers

        for _ in range(8):
            current, self.superseded, self.strangers = listing()
            try:
                with ThreadPoolExecutor(8) as pool:
                    contents = list(pool.map(lambda part: folder.read(part.name), current))
            except FileNotFoundError:  # the driver merged them meanwhile
                continue
            self.last_commit = max((part.last for part in current), default=0)
            if set(current) >= {part for part in listing()[0] if part.last <= self.last_commit}:
                break
        else:
            raise RunError(f"The attempts in {folder} keep changing while they are read.")
        self.contents = {
            part: data
            for part, data in zip(current, contents, strict=True)
            if digest(data) == part.digest
        }
        self.damaged = [part for part in current if part not in self.contents]

    def _has_other_pairs(self, part: Part) -> bool:
        data, ids = self.contents[part], self.run.pair_ids
        if (self.run.read_attempts(part, data, ["order"])["order"] >= len(ids)).any():
            return True
        rows = self.run.read_attempts(part, data, ["order", "pair_id"])
        return bool(rows["pair_id"].ne_missing(ids.gather(rows["order"])).any())

    def _find_levels(self) -> pl.Series:
        """Find each row's level, or that it is withdrawn or broken."""
        # An attempt needs all those before it, and counts once.
        logged, levels = np.zeros(len(self.run.pair_ids), np.uint32), [pl.Series(dtype=pl.Int16)]
        for keys in map(self._read_keys, self.contents):
            rows = keys.filter(pl.col("level") != WITHDRAWN)
            orders, places = rows["order"].to_numpy(), rows.select(_PLACE).to_series().to_numpy()
            if (rows["attempt"].to_numpy() != logged[orders] + places).any():
                return _mark_broken(pl.concat(map(self._read_keys, self.contents)))
            np.add.at(logged, orders, np.uint32(1))
            levels.append(keys["level"])
        return pl.concat(levels, rechunk=True)

    def _read_keys(self, part: Part) -> pl.DataFrame:
        rows = self.run.read_attempts(part, self.contents[part], ["order", "attempt", "budgets"])
        return rows.select("order", "attempt", level=find_attempt_levels(self.run.manifest))


def _mark_broken(keys: pl.DataFrame) -> pl.Series:
    rows = keys.with_row_index().filter(pl.col("level") != WITHDRAWN)
    distinct = rows.unique(["order", "attempt"], keep="first", maintain_order=True)
    kept = distinct.filter((pl.col("attempt") != _PLACE).cum_sum().over("order") == 0)
    return (
        keys["level"]
        .rechunk()
        .scatter(rows.join(kept, on="index", how="anti")["index"].sort(), _BROKEN)
    )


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
