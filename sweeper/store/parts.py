"""The log of attempts: numbered Parquet parts, each named after the hash of its bytes."""

import hashlib
import io
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import polars as pl

from sweeper.core.errors import RunError
from sweeper.store.folder import Folder

log = logging.getLogger(__name__)

DIRECTORY = "attempts"
IDS = pl.List(pl.Int32)
SCHEMA: dict[str, Any] = {
    "order": pl.UInt32,
    "attempt": pl.UInt32,
    "method": pl.String,
    "rung": pl.Int32,
    "k": pl.Int32,
    "reached": pl.Boolean,
    "prompt_ids": IDS,
    "loss": pl.Float64,
    "margin": pl.Float64,
    "rank": pl.Int32,
    "model_tokens": pl.Int64,
    "allowance": pl.Int64,
    "cut_short": pl.Boolean,
    "exhausted": pl.Boolean,
    "witness_k": pl.Int32,
    "prompt": pl.String,
    "pieces": pl.List(pl.String),
    "typeable": pl.Boolean,
    "needs_budget": pl.Int64,
    "error": pl.String,
}
MERGE_AT = 64  # parts of one size
_MERGE_BYTES = 32 << 20
_NAME = re.compile(r"(\d{10})-(\d{10})-([0-9a-f]{16})\.parquet")


@dataclass(frozen=True, order=True)
class Part:
    """Holds the commits `first` to `last`, and supersedes any part that holds fewer of them."""

    first: int
    last: int
    digest: str

    @property
    def name(self) -> str:
        return f"{DIRECTORY}/{self.first:010}-{self.last:010}-{self.digest}.parquet"

    @property
    def tier(self) -> int:
        span, tier = self.last - self.first + 1, 0
        while span >= MERGE_AT:
            span, tier = span // MERGE_AT, tier + 1
        return tier


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def to_parquet(frame: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return buffer.getvalue()


class Snapshot:
    """The attempts that were stored at one moment, kept compressed until columns are asked for."""

    def __init__(self, folder: Folder) -> None:
        for _ in range(8):
            current, self.superseded = _list(folder)
            try:
                with ThreadPoolExecutor(8) as pool:
                    contents = list(pool.map(lambda part: folder.read(part.name), current))
            except FileNotFoundError:  # the driver merged them meanwhile
                continue
            if set(current) >= {
                p for p in _list(folder)[0] if current and p.last <= current[-1].last
            }:
                break
        else:
            raise RunError(f"The attempts in {folder} keep changing while they are read.")
        self.last_commit = max((part.last for part in current), default=0)
        self.contents = {
            part: data
            for part, data in zip(current, contents, strict=True)
            if digest(data) == part.digest
        }
        self.damaged = [part for part in current if part not in self.contents]
        for part in self.damaged:
            log.warning("%s/%s is damaged; the attempts in it do not count.", folder, part.name)
        self._counts: pl.Series | None = None
        self._counts = _unbroken_chains(self.frame(["order", "attempt"]))

    @property
    def is_whole(self) -> bool:
        return not self.damaged and self._counts is None

    def frame(
        self, columns: Sequence[str] = tuple(SCHEMA), keep: pl.Series | None = None
    ) -> pl.DataFrame:
        """In the order of writing. `keep` says for each `order` whether it is wanted."""
        frames, start = [pl.DataFrame(schema=SCHEMA).select(columns)], 0
        for data in self.contents.values():
            frame = pl.read_parquet(data, columns=list(columns))
            start += (height := frame.height)
            if self._counts is not None:
                frame = frame.filter(self._counts[start - height : start])
            frames.append(frame if keep is None else frame.filter(keep.gather(frame["order"])))
        return pl.concat(frames)


def _unbroken_chains(keys: pl.DataFrame) -> pl.Series | None:
    """Which rows count, or None if all do. An attempt needs all those before it, and counts once."""
    place = pl.int_range(pl.len(), dtype=pl.UInt32).over("order")
    if keys.select((pl.col("attempt") == place).all()).item():
        return None
    rows = keys.with_row_index().unique(["order", "attempt"], keep="first", maintain_order=True)
    kept = rows.filter((pl.col("attempt") != place).cum_sum().over("order") == 0)["index"]
    return pl.repeat(False, keys.height, eager=True).scatter(kept, True)


def _list(folder: Folder) -> tuple[list[Part], list[Part]]:
    """The parts that count, and those that a merge has superseded."""
    matches = filter(None, map(_NAME.fullmatch, folder.names(DIRECTORY)))
    parts = [Part(int(match[1]), int(match[2]), match[3]) for match in matches]
    current: list[Part] = []
    superseded = []
    for part in sorted(parts, key=lambda part: (part.first, -part.last)):
        before = current[-1] if current else None
        if (
            before
            and part.last <= before.last
            and (part.first, part.last) != (before.first, before.last)
        ):
            superseded.append(part)
        else:
            current.append(part)
    return current, superseded


class AttemptLog:
    """Appends to the log. Each method can be called again after it fails part of the way."""

    def __init__(self, folder: Folder, snapshot: Snapshot) -> None:
        self._folder = folder
        self._last_commit = snapshot.last_commit
        self._sizes = {part: len(data) for part, data in snapshot.contents.items()}
        self._leftovers = list(snapshot.superseded)

    def repair(self, snapshot: Snapshot) -> None:
        """Set damaged parts aside, and rewrite the log without what was built on them."""
        for part in snapshot.damaged:
            aside = part.name.replace(DIRECTORY, "damaged") + ".damaged"
            self._folder.write(aside, self._folder.read(part.name))
            log.warning("Set aside as %s/%s. Its work will be redone.", self._folder, aside)
        old = [*snapshot.contents, *snapshot.damaged]
        self._sizes = dict([self._write(snapshot.frame(), 0, self._last_commit + 1)])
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
        alike = len(newest) == MERGE_AT and len({part.tier for part in newest}) == 1
        if not alike or sum(self._sizes[part] for part in newest) > _MERGE_BYTES:
            return False
        try:
            contents = list(pool.map(self._folder.read, [part.name for part in newest]))
        except FileNotFoundError:
            contents = []
        if [digest(data) for data in contents] != [part.digest for part in newest]:
            return False  # the next resume sets the damage aside
        frame = pl.concat(map(pl.read_parquet, contents), rechunk=True)
        self._sizes.update([self._write(frame, newest[0].first, newest[-1].last)])
        self._leftovers += newest
        for part in newest:
            del self._sizes[part]
        return True

    def _write(self, frame: pl.DataFrame, first: int, last: int) -> tuple[Part, int]:
        data = to_parquet(frame)
        part = Part(first, last, digest(data))
        self._folder.write(part.name, data)
        return part, len(data)
