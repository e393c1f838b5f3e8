"""A study that is ready to work: a folder for each combination, kept from one time to the next."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.privacy import redact
from sweeper.job.config import Job
from sweeper.job.record import record_of
from sweeper.job.study import Variant
from sweeper.model.files import ModelSource
from sweeper.model.source import inspect_model
from sweeper.planning.estimate import estimate
from sweeper.planning.plan import make_plan
from sweeper.planning.request import Request, out_of
from sweeper.results.study import Study, labels_of
from sweeper.store.columns import digest
from sweeper.store.folder import open_folder
from sweeper.store.manifest import Manifest, read_manifest
from sweeper.store.study import Member, public_values, read_members, write_members

_LONGEST_LABEL, _LONGEST_NAME = 48, 200


class Roster:
    """Making one changes nothing."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self.out = out_of(variants[0].job).rstrip("/")
        self._folder = open_folder(self.out)
        if read_manifest(self._folder) is not None:
            raise InputError(f"{self.out} holds a run, not a study. Choose another --out.")
        self._members = _members_of(variants, read_members(self._folder) or [])
        self._stored = [self._read_manifest(member) for member in self._members]
        dtypes = [manifest["model"]["dtype"] if manifest else None for manifest in self._stored]
        self._jobs = _with_one_dtype([variant.job for variant in variants], dtypes)

    def by_model(self) -> list[dict[str, Request]]:
        """For each model, its runs by their names."""
        groups: dict[object, dict[str, Request]] = {}
        for member, job in zip(self._members, self._jobs, strict=True):
            own = job.model_copy(update={"out": f"{self.out}/{member.name}"})
            request = Request(own, defaults=self._defaults_over_seeds(member))
            groups.setdefault((job.model, job.revision, job.dtype), {})[member.name] = request
        return list(groups.values())

    def save(self) -> None:
        write_members(self._folder, self._members)

    def note(self, name: str, error: str) -> None:
        next(member for member in self._members if member.name == name).error = redact(error)
        self.save()

    def study(self) -> Study:
        return Study(self.out, self._members)

    def _read_manifest(self, member: Member) -> Manifest | None:
        with suppress(InputError):  # it is reported when its run is opened
            return read_manifest(open_folder(f"{self.out}/{member.name}"))
        return None

    def _defaults_over_seeds(self, member: Member) -> dict[str, Any] | None:
        """Runs that differ only in their seed are averaged, so their open keys must mean the same."""
        setting = member.job | {"seed": None}
        siblings = (
            manifest
            for other, manifest in zip(self._members, self._stored, strict=True)
            if manifest and other.job | {"seed": None} == setting
        )
        return next((manifest["defaults"] for manifest in siblings), None)


def _with_one_dtype(jobs: Sequence[Job], stored: Sequence[str | None]) -> list[Job]:
    """`auto` is what the study's runs have so far, or else what its largest model needs.

    Otherwise the precision and its margin would change with the model, and pass for its doing.
    """
    dtypes = {dtype for job, dtype in zip(jobs, stored, strict=True) if job.dtype == "auto"} - {
        None
    }
    automatic = (job for job in jobs if job.dtype == "auto" and not dtypes)
    for source in {
        ModelSource(job.model, job.revision, job.trust_remote_code) for job in automatic
    }:
        with suppress(InputError):  # it is reported when its run is opened
            dtypes.add(inspect_model(source).dtype("auto"))
    shared = "bfloat16" if "bfloat16" in dtypes else next(iter(dtypes), "auto")
    return [
        job.model_copy(update={"dtype": dtype or shared}) if job.dtype == "auto" else job
        for job, dtype in zip(jobs, stored, strict=True)
    ]


def estimate_study(variants: Sequence[Variant]) -> dict[str, Any]:
    runs = []
    jobs = _with_one_dtype([variant.job for variant in variants], [None] * len(variants))
    for member, job in zip(_members_of(variants), jobs, strict=True):
        run: dict[str, Any] = {"name": member.name, "values": member.values}
        try:
            runs.append(run | {"plan": estimate(make_plan(job)), "error": None})
        except InputError as error:
            runs.append(run | {"plan": None, "error": str(error)})
    costs = ("model_tokens", "gpu_hours", "core_hours")
    names = ("pairs", *costs, *(f"{cost}_at_most" for cost in costs))
    totals = {name: sum(run["plan"][name] for run in runs if run["plan"]) for name in names}
    return {"runs": runs, **totals}


def _members_of(variants: Sequence[Variant], earlier: Sequence[Member] = ()) -> list[Member]:
    """A run keeps its folder when values are added, and when a key that it had is newly varied."""
    members: list[Member] = []
    shown = public_values([variant.values for variant in variants])
    for variant, values, proposal in zip(variants, shown, _names(shown), strict=True):
        job, whole = (
            record_of(variant.job),
            digest(json.dumps(variant.values, sort_keys=True).encode()),
        )
        taken = {member.name.casefold() for member in members}
        reserved = taken | {member.name.casefold() for member in earlier}
        same_values = (member.name for member in earlier if member.values_digest == whole)
        same_job = (
            member.name
            for member in earlier
            if member.values.keys() != values.keys() and record_of(Job(**member.job)) == job
        )
        kept = (name for name in chain(same_values, same_job) if name.casefold() not in taken)
        numbered = chain([proposal], (f"{proposal}-{number}" for number in count(2)))
        fresh = (name for name in numbered if name.casefold() not in reserved)
        members.append(Member(next(chain(kept, fresh)), values, job, values_digest=whole))
    return members


def _names(values: Sequence[dict[str, Any]]) -> Iterator[str]:
    keys = list(values[0])
    for labels in zip(
        *(labels_of([varied[key] for varied in values]) for key in keys), strict=True
    ):
        safe = (re.sub(r"[^A-Za-z0-9.+-]+", "_", label).strip("_.") for label in labels)
        parts = (f"{key}={text[:_LONGEST_LABEL]}" for key, text in zip(keys, safe, strict=True))
        yield ",".join(parts)[:_LONGEST_NAME]
