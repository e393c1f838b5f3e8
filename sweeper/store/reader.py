"""Reads a run's manifest with its pairs, and tells which of the folder's files belong to it."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import polars as pl

from sweeper.core.errors import InputError
from sweeper.store import migrations
from sweeper.store.columns import (
    ATTEMPT_COLUMNS,
    DEFAULTS,
    PAIR_COLUMNS,
    digest,
    name_own_columns,
    read_columns,
)
from sweeper.store.file_names import Part, TaskFile
from sweeper.store.folder import Folder, describe_error
from sweeper.store.kinds import KINDS
from sweeper.store.manifest import FORMAT_VERSION, MANIFEST, Manifest

log = logging.getLogger(__name__)

PAIRS = "pairs.parquet"
NEXT_PAIRS = "pairs-next.parquet"
"""Holds a growing run's pairs while the manifest and `PAIRS` are replaced, one after the other."""


@dataclass(frozen=True)
class StoredRun:
    """A run's folder, its manifest, and the pairs that go with that manifest."""

    folder: Folder
    manifest: Manifest
    pairs_file: bytes
    """Empty for an exploration."""

    def pairs(self, *names: str, rows: slice | pl.Expr | None = None) -> pl.DataFrame:
        """Read some columns or all, of a slice of the rows or those that meet a condition."""
        return read_columns(self.pairs_file, PAIR_COLUMNS, names or list(PAIR_COLUMNS), rows=rows)

    @cached_property
    def pair_ids(self) -> pl.Series:
        """By `order`."""
        return self.pairs("order", "pair_id").unique("order").sort("order")["pair_id"].rechunk()

    @cached_property
    def own_columns(self) -> dict[str, str]:
        """The stored name of each column that is the user's own, and its name in the export."""
        return name_own_columns(list(pl.scan_parquet(self.pairs_file).collect_schema()))

    def describe_goal(self) -> str:
        several, has_choices = self.pairs("y_any_ids", "choices_ids").count().row(0)
        return replace(self.manifest.goal, has_choices=has_choices > 0).describe(several > 0)

    def owns(self, file: Part | TaskFile) -> bool:
        if file.run_id is not None:
            return file.run_id == self.manifest.run_id
        return migrations.is_adopted(self.manifest, file)

    def read_attempts(self, part: Part, data: bytes, names: Sequence[str] = ()) -> pl.DataFrame:
        older = (
            {} if part.run_id else migrations.make_attempt_defaults(self.manifest, self.pair_ids)
        )
        return read_columns(data, ATTEMPT_COLUMNS, names or list(ATTEMPT_COLUMNS), DEFAULTS | older)

    def warn_of_strangers(self, files: Sequence[Part | TaskFile]) -> None:
        for file in files:
            origin = "may be from" if migrations.is_in_doubt(self.manifest, file) else "is from"
            log.warning("%s/%s %s another run, and is ignored.", self.folder, file.name, origin)


def read_manifest(folder: Folder) -> Manifest | None:
    """Read a manifest of any format so far. None if the folder holds no run yet."""
    try:
        keys = json.loads(folder.read(MANIFEST))
        version = keys["format_version"]
        manifest = migrations.migrate_manifest(keys) if version <= FORMAT_VERSION else None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {describe_error(error)}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder}/{MANIFEST} is damaged, or is not a run's manifest.") from None
    if manifest is None:
        problem = f"has format version {version}; this release reads up to {FORMAT_VERSION}"
    elif manifest.kind not in KINDS:
        problem = f"holds a kind of run that this release does not know, {manifest.kind[:40]!r}"
    else:
        return manifest
    raise InputError(f"{folder} {problem}. Upgrade reachability-sweeper.")


def read_run(folder: Folder) -> StoredRun | None:
    """Read a run's manifest and the pairs that go with it. None if the folder holds no run yet."""
    manifest = read_manifest(folder)
    while manifest is not None and (pairs := _read_pairs_file(folder, manifest)) is None:
        seen, manifest = manifest, read_manifest(folder)
        if manifest == seen:  # so the run did not grow meanwhile
            raise InputError(f"{folder}/{PAIRS} is damaged: its hash is not the manifest's.")
    if manifest is None or pairs is None:
        return None
    return StoredRun(folder, migrations.migrate_run(folder, manifest, pairs), pairs)


def _read_pairs_file(folder: Folder, manifest: Manifest) -> bytes | None:
    if manifest.pairs_digest is None:
        return b""
    with suppress(OSError):  # it is deleted only once the other is in place
        if digest(data := folder.read(NEXT_PAIRS)) == manifest.pairs_digest:
            return data
    try:
        data = folder.read(PAIRS)
    except OSError as error:
        raise InputError(f"Cannot read {folder}/{PAIRS}: {describe_error(error)}.") from None
    return _share_copy(data) if digest(data) == manifest.pairs_digest else None


@lru_cache(1)
def _share_copy(data: bytes) -> bytes:
    """Return the copy of these bytes that is in memory already, if there is one."""
    # A driver opens its run several times, and a million pairs take 130 MB.
    return data
