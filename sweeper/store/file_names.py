"""The names of a run's logged files: the parts of its attempt log, and its finished tasks."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sweeper.store.folder import Folder

BANK = "bank.npy"
ATTEMPTS = "attempts"
_PART_NAME = re.compile(r"(\d{10})-(\d{10})-(?:([0-9a-f]{16})-)?([0-9a-f]{16})\.parquet")


@dataclass(frozen=True)
class Part:
    """Holds the commits `first` to `last`, and supersedes any part that holds fewer of them."""

    first: int
    last: int
    run_id: str | None
    """None in format 1."""
    digest: str

    @property
    def name(self) -> str:
        run = f"{self.run_id}-" if self.run_id else ""
        return f"{ATTEMPTS}/{self.first:010}-{self.last:010}-{run}{self.digest}.parquet"


def list_parts(folder: Folder) -> list[Part]:
    matches = filter(None, map(_PART_NAME.fullmatch, folder.names(ATTEMPTS)))
    return [Part(int(match[1]), int(match[2]), match[3], match[4]) for match in matches]


def split_superseded(parts: Iterable[Part]) -> tuple[list[Part], list[Part]]:
    """Split one run's parts into those that count and those that a merge has superseded."""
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


TASKS = "found"
_TASK_FILE_NAME = re.compile(r"(?:([0-9a-f]{16})-)?([0-9a-f]{16})\.json")


@dataclass(frozen=True)
class TaskFile:
    """A file with the results of finished tasks."""

    run_id: str | None
    """None in format 1."""
    digest: str

    @property
    def name(self) -> str:
        run = f"{self.run_id}-" if self.run_id else ""
        return f"{TASKS}/{run}{self.digest}.json"


def list_task_files(folder: Folder) -> list[TaskFile]:
    matches = filter(None, map(_TASK_FILE_NAME.fullmatch, folder.names(TASKS)))
    return [TaskFile(match[1], match[2]) for match in matches]
