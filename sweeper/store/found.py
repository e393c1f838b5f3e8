"""The names of the files in which a run keeps its finished tasks."""

import re
from dataclasses import dataclass

from sweeper.store.folder import Folder

DIRECTORY = "found"
_NAME = re.compile(r"(?:([0-9a-f]{16})-)?([0-9a-f]{16})\.json")


@dataclass(frozen=True)
class FoundFile:
    run_id: str | None
    """None in format 1."""
    digest: str

    @property
    def name(self) -> str:
        run = f"{self.run_id}-" if self.run_id else ""
        return f"{DIRECTORY}/{run}{self.digest}.json"


def list_found(folder: Folder) -> list[FoundFile]:
    matches = filter(None, map(_NAME.fullmatch, folder.names(DIRECTORY)))
    return [FoundFile(match[1], match[2]) for match in matches]
