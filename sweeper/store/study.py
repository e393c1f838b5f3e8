"""The file that lists a study's runs, each of which is an ordinary run folder beside it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sweeper.core.errors import InputError
from sweeper.store.folder import Folder, reason

STUDY = "study.json"


@dataclass
class Member:
    name: str
    """Its folder."""
    values: dict[str, Any]
    job: dict[str, Any]
    error: str | None = None
    """Why it last ended badly."""


def read_members(folder: Folder) -> list[Member] | None:
    """None if the folder holds no study."""
    try:
        listed = json.loads(folder.read(STUDY))["runs"]
        return [Member(one["name"], one["values"], one["job"], one["error"]) for one in listed]
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {reason(error)}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder}/{STUDY} is damaged. Delete it, and 'sweeper study' writes it again."
        ) from None


def write_members(folder: Folder, members: Sequence[Member]) -> None:
    try:
        folder.write(STUDY, json.dumps({"runs": list(map(asdict, members))}, indent=2).encode())
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {reason(error)}.") from None


def refuse_a_study(folder: Folder) -> None:
    if STUDY in folder.names():
        raise InputError(
            f"{folder} holds a study, which 'sweeper study' resumes. Its runs are the folders in it."
        )
