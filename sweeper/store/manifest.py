"""The manifest, which says what a run is. docs/run-folder.md describes each key."""

import json
import operator
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from sweeper.core.constraints import Layout
from sweeper.core.errors import InputError
from sweeper.core.goal import Goal, Reasoning
from sweeper.store.budget import BudgetSchedule
from sweeper.store.folder import Folder

FORMAT_VERSION = 3
ENCODING_VERSION = 3
"""Raise it with any change to the ids that a text gets."""
MANIFEST = "manifest.json"

_LIBRARIES = (
    "reachability-sweeper",
    "torch",
    "transformers",
    "tokenizers",
    "ray",
    "vllm",
    "polars",
)
_NullAsEmpty = Annotated[
    str, BeforeValidator(lambda text: text or ""), PlainSerializer(lambda text: text or None)
]
_OMITTED_IF_NONE = Field(exclude_if=lambda value: value is None)

# A run id names a file here, and may come from a stranger's folder.


class Record(BaseModel):
    """A part of a manifest. Keys that a later release has added are kept as they are."""

    model_config = ConfigDict(extra="allow", frozen=True)


class ModelRecord(Record):
    """The model that a run was made with. An imported run knows nothing of it."""

    name: _NullAsEmpty = ""
    revision: _NullAsEmpty = ""
    dtype: _NullAsEmpty = ""
    base: str | None = None
    parameters: int | None = None
    in_memory: bool = False
    with_images: bool = False
    probe: tuple[float, ...] | None = None
    probe_tolerance: float | None = None


class TemplateRecord(Record):
    chat: str | None = None
    default_system: str | None = None
    reply_header: str = ""
    marker_ids: list[int] = []


class AuditRecord(Record):
    factor: int | float
    of: Literal["budget", "cost"] = "budget"
    """What the factor multiplies: the run's budget, or what the run spent on each pair."""


class BankRecord(Record):
    """The token bank's hash and cost. The first `pairs` share that, from the budget at `level` on."""

    digest: str
    model_tokens: int
    pairs: int
    level: int


class Format1Record(Record):
    """The budget and the files of a run that began in format 1. Only `migrations` reads it."""

    budget: int | None
    files: list[str] | None = None


@dataclass(frozen=True)
class Extent:
    """A run as it is, or as it was before its budget was raised or its pairs grew."""

    levels: int
    """How many of its budgets count."""
    growth: int
    """Rows count if they were added by this growth or an earlier one."""


class Manifest(Record):
    """A run's manifest with today's keys. A new key's default is what older folders get."""

    format_version: int
    run_id: str | None = None
    created: str
    kind: str
    job: dict[str, Any] | None = None
    """The job's keys, which `job.record` reads and writes. An imported run has none."""
    defaults: dict[str, Any] = {}
    model: ModelRecord
    alphabet: int | None = None
    tokenizer: str | None = None
    layout: Layout | None = None
    stop_ids: tuple[int, ...] | None = None
    reasoning: Annotated[Reasoning | None, _OMITTED_IF_NONE] = None
    whole_words: bool = Field(default=False, exclude_if=operator.not_)
    """Whether `goal.within` counts whole words only."""
    template: TemplateRecord | None = None
    lengths: list[int]
    budget: int | None = None
    budgets: list[int | None]
    encoding: int = ENCODING_VERSION
    dataset_commit: str | None = None
    states: list[int]
    growth: int = 0
    identity: dict[str, Any]
    """By dotted key, all that a job must match to resume the run."""
    pairs_digest: str | None = None
    libraries: dict[str, str]
    extends: Extent | None = None
    format_1: Format1Record | None = None
    audit: Annotated[AuditRecord | None, _OMITTED_IF_NONE] = None
    bank: Annotated[BankRecord | None, _OMITTED_IF_NONE] = None
    imported_from: Annotated[str | None, _OMITTED_IF_NONE] = None
    local_paths: dict[str, str] = Field(default={}, exclude=True)
    """Where the run's inputs lie on this machine. They are never written into the folder."""

    @model_validator(mode="before")
    @classmethod
    def _add_histories(cls, keys: dict[str, Any]) -> dict[str, Any]:
        states = [keys["job"]["pairs"]["states"]] if keys.get("job") else []
        return {"budgets": [keys.get("budget")], "states": states, **keys}

    @classmethod
    def create(cls, kind: str, fields: Mapping[str, Any]) -> Self:
        """Make the manifest of a new run."""
        header = {
            "format_version": FORMAT_VERSION,
            "run_id": make_run_id(),
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "kind": kind,
            "libraries": _find_library_versions(),
        }
        return cls._from_fields(header, fields)

    def update(self, fields: Mapping[str, Any]) -> Self:
        """Return a copy with these fields replaced."""
        return self._from_fields(dict(self), fields)

    @classmethod
    def _from_fields(cls, base: Mapping[str, Any], fields: Mapping[str, Any]) -> Self:
        assert fields.keys() <= cls.model_fields.keys(), f"unknown keys among {list(fields)}"
        manifest = cls.model_validate({**base, **fields})
        # Through JSON, so that it equals what a reader of the folder will get.
        return cls.model_validate(manifest.to_json() | {"local_paths": manifest.local_paths})

    def to_json(self) -> dict[str, Any]:
        """Return the keys as the folder holds them."""
        return dict(json.loads(json.dumps(self.model_dump())))

    @property
    def is_sweep(self) -> bool:
        return self.kind == "sweep"

    @property
    def is_imported(self) -> bool:
        return self.kind == "import"

    @property
    def goal(self) -> Goal:
        keys = {name: value for name, value in (self.job or {}).get("goal", {}).items() if value}
        keys |= {"reasoning": self.reasoning, "whole_words": self.whole_words}
        return Goal(**keys, stop_ids=self.stop_ids or ())

    @property
    def schedule(self) -> BudgetSchedule:
        return BudgetSchedule.of(self.budgets, self.identity.get("tries"))

    @property
    def skips_lengths(self) -> bool:
        """Whether its ladder takes a miss at one length for a miss at every shorter one too."""
        return bool(self.identity["strategy"] == "fast")


def make_run_id() -> str:
    return secrets.token_hex(8)


def add_todays_versions(libraries: Mapping[str, str]) -> dict[str, str]:
    """Return a run's library versions, with today's named after them where they differ."""
    known = {name: versions.split(", then ") for name, versions in libraries.items()}
    return dict(libraries) | {
        name: ", then ".join(dict.fromkeys([*known.get(name, ()), version]))
        for name, version in _find_library_versions().items()
    }


class DifferentJob(InputError):
    """A folder holds a run that the job cannot resume."""

    def __init__(self, folder: Folder, difference: str) -> None:
        super().__init__(f"{folder} holds a different job: {difference}. Choose another --out.")
        self.difference = difference


def check_identity(folder: Folder, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Raise `DifferentJob`, naming each key in which the two identities differ."""
    stored, wanted = json.loads(json.dumps([stored, wanted]))
    differences = [
        f"{key} was {_format_value(stored.get(key))} and is now {_format_value(wanted.get(key))}"
        for key in dict.fromkeys([*stored, *wanted])
        if stored.get(key) != wanted.get(key)
    ]
    if differences:
        raise DifferentJob(folder, "; ".join(differences))


def _format_value(value: Any) -> str:
    text = "not set" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 160 else f"{text[:160]}..."


@cache
def _find_library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
