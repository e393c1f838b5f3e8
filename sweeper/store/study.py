"""The file that lists a study's runs, each of which is an ordinary run folder beside it."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.privacy import PATH_KEYS, public_ladder, redact
from sweeper.store.folder import Folder, describe_error
from sweeper.store.migrations import migrate_member

STUDY = "study.json"
_HOME = r"^(~[^/]*|(.*/)?(home|[Uu]sers)/[^/]+)?/"


@dataclass
class StudyMember:
    """A run's entry in its study's list."""

    name: str
    """Its folder."""
    values: dict[str, Any]
    """Those of the varied keys, with paths cut short."""
    job: dict[str, Any]
    error: str | None = None
    """Why it last ended badly."""
    values_digest: str = ""
    """Of the values in full."""


def shorten_paths(values: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each run's varied values, with as few of a path's last names as tell it from the others."""
    paths: set[PurePath] = set()
    for varied in values:
        _map_paths(varied, paths.add)

    def shorten(path: PurePath) -> str:
        names = PurePath(re.sub(_HOME, "", str(path))).parts
        kept = 1
        while kept < len(names) and any(
            p != path and p.parts[-kept:] == names[-kept:] for p in paths
        ):
            kept += 1
        return "/".join([".", *map(redact, names[-kept:])])

    return [_map_paths(varied, shorten) for varied in values]


def _map_paths(value: Any, change: Callable[[PurePath], Any], key: str = "") -> Any:
    if key == "ladder.":
        return public_ladder(value)
    if isinstance(value, dict):
        return {name: _map_paths(item, change, f"{key}{name}.") for name, item in value.items()}
    may_be_a_path = key[:-1] in (*PATH_KEYS, "pairs", "search_path") and isinstance(value, str)
    return (
        change(PurePath(value)) if may_be_a_path and value.startswith(("/", "~", "..")) else value
    )


def read_members(folder: Folder) -> list[StudyMember] | None:
    """Read a study's list of runs. None if the folder holds no study."""
    try:
        listed = json.loads(folder.read(STUDY))["runs"]
        for member in listed:
            migrate_member(member)
        shown = shorten_paths([member["values"] for member in listed])
        return [
            StudyMember(entry["name"], values, entry["job"], entry["error"], entry["values_digest"])
            for entry, values in zip(listed, shown, strict=True)
        ]
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {describe_error(error)}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder}/{STUDY} is damaged. Delete it, and 'sweeper study' writes it again."
        ) from None


def write_members(folder: Folder, members: Sequence[StudyMember]) -> None:
    try:
        folder.write(STUDY, json.dumps({"runs": list(map(asdict, members))}, indent=2).encode())
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {describe_error(error)}.") from None


def refuse_a_study(folder: Folder) -> None:
    if STUDY in folder.names():
        raise InputError(
            f"{folder} holds a study, which 'sweeper study' resumes. Its runs are the folders in it."
        )
