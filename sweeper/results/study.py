"""Reading a study's folder, finished or not."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

from sweeper.core.errors import InputError
from sweeper.results.run import RunResults
from sweeper.results.status import Status
from sweeper.store.folder import open_folder
from sweeper.store.manifest import MANIFEST
from sweeper.store.study import StudyMember, read_members


class MemberStatus(TypedDict):
    name: str
    values: dict[str, Any]
    error: str | None
    status: Status | None


class StudyStatus(TypedDict):
    """What `sweeper status --json` prints for a study."""

    runs: list[MemberStatus]


def make_labels(values: Sequence[Any]) -> list[str]:
    """Make short texts that tell the values of one key apart."""

    def text(value: Any, brief: bool) -> str:
        if isinstance(value, dict):
            others = [other if isinstance(other, dict) else {} for other in values]
            differing = {
                k: v for k, v in value.items() if any(other.get(k) != v for other in others)
            }
            return (
                " ".join(f"{key}={text(item, brief)}" for key, item in differing.items())
                or "default"
            )
        if not isinstance(value, str):
            return json.dumps(value, ensure_ascii=False)
        return value.rstrip("/").rpartition("/")[2] if brief else value

    brief, full = ([text(value, way) for value in values] for way in (True, False))
    return brief if len(set(brief)) == len(set(full)) else full


@dataclass(frozen=True)
class Study:
    """A study's folder, and the runs that it lists."""

    location: str
    members: Sequence[StudyMember]

    @property
    def varied(self) -> list[str]:
        return list(self.members[0].values)

    @cached_property
    def runs(self) -> dict[str, RunResults]:
        """By name, those that have been started and can be read."""
        runs = {}
        for member in self.members:
            with suppress(InputError):
                runs[member.name] = RunResults(f"{self.location}/{member.name}")
        return runs

    def status(self) -> StudyStatus:
        return {
            "runs": [
                {
                    "name": member.name,
                    "values": member.values,
                    "error": self.find_error(member),
                    "status": run.status() if (run := self.runs.get(member.name)) else None,
                }
                for member in self.members
            ]
        }

    def find_names(self, values: Mapping[str, Any]) -> list[str]:
        """Name the runs that have these values. A path is known by its last name."""

        def shorten(value: Any) -> Any:
            return (
                os.fspath(value).rstrip("/").rpartition("/")[2]
                if isinstance(value, str | os.PathLike)
                else value
            )

        for spell in (lambda value: value, shorten):
            if names := [
                m.name
                for m in self.members
                if all(spell(m.values[key]) == spell(value) for key, value in values.items())
            ]:
                return names
        return []

    def find_error(self, member: StudyMember) -> str | None:
        is_started = MANIFEST in open_folder(self.location).names(member.name)
        if is_started and member.name not in self.runs:
            return f"Its folder cannot be read; 'sweeper status {self.location}/{member.name}' says why."
        return member.error


def open_study(location: str) -> Study | None:
    members = read_members(folder := open_folder(location))
    return Study(str(folder), members) if members else None
