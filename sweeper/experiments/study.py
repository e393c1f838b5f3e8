"""A study: a sweep for each combination of the varied keys, each in a folder that it keeps."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from typing import Any

from sweeper.config.job import Job
from sweeper.config.record import make_job_record
from sweeper.config.study import Variant
from sweeper.core.errors import InputError, RunError
from sweeper.core.privacy import redact
from sweeper.core.text import format_count
from sweeper.experiments.base import Experiment
from sweeper.experiments.sweep import SweepExperiment
from sweeper.experiments.transfer import TransferExperiment
from sweeper.model.pretrained import inspect_model
from sweeper.model.source import ModelSource
from sweeper.planning.estimate import estimate
from sweeper.planning.planner import make_plan
from sweeper.planning.request import RunRequest, require_out
from sweeper.results.run import RunResults
from sweeper.results.study import Study, make_labels
from sweeper.search.effort import Tries
from sweeper.store.columns import digest
from sweeper.store.folder import open_folder
from sweeper.store.manifest import Manifest
from sweeper.store.reader import read_manifest
from sweeper.store.study import StudyMember, read_members, shorten_paths, write_members

log = logging.getLogger(__name__)

_LONGEST_LABEL, _LONGEST_NAME = 48, 200
_MODEL_KEYS = {
    *("model", "revision", "trust_remote_code", "dtype", "search_path", "engine", "device"),
    *("replicas", "gpus", "split", "address", "runtime"),
}


class _MemberSweep(SweepExperiment):
    """One of a study's runs. To the study, it has failed if any of its pairs has."""

    def __init__(self, member: StudyMember, request: RunRequest) -> None:
        super().__init__(request)
        self.member = member

    def result(self) -> str:
        if failed := RunResults(location := super().result()).status()["failed"]:
            raise RunError(
                f"{format_count(failed, 'pair')} failed. Add --retry-failed to try them again."
            )
        return location


class StudyExperiment(Experiment[Study]):
    """Its children are its runs, model by model, and their transfers. One that fails stops no other."""

    kind = "study"

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._variants = variants

    @property
    def location(self) -> str:
        return require_out(self._variants[0].job).rstrip("/")

    def validate(self) -> None:
        self._folder = open_folder(self.location)
        if read_manifest(self._folder) is not None:
            raise InputError(f"{self.location} holds a run, not a study. Choose another --out.")
        self._members = _name_members(self._variants, read_members(self._folder) or [])
        self._stored = [self._read_manifest(member) for member in self._members]
        dtypes = [manifest.model.dtype if manifest else None for manifest in self._stored]
        self._jobs = _unify_dtype([variant.job for variant in self._variants], dtypes)

    def children(self) -> Iterator[Experiment[Any]]:
        write_members(self._folder, self._members)
        by_model: dict[object, list[tuple[StudyMember, Job]]] = {}
        for member, job in zip(self._members, self._jobs, strict=True):
            by_model.setdefault((job.model, job.revision, job.dtype), []).append((member, job))
        for group in by_model.values():
            sweeps = sorted(self._validate_sweeps(group), key=_rank_demands)
            while sweeps:
                log.info("Run %s", sweeps[0].member.name)
                yield sweeps.pop(0)
        if len(by_model) > 1 and "model" in self._members[0].values:
            for group in by_model.values():
                yield from self._make_transfers(group)

    def handle_child_error(self, child: Experiment[Any], error: InputError | RunError) -> None:
        if not isinstance(child, _MemberSweep):
            log.warning("A transfer between two of the study's models failed: %s", error)
            return
        log.warning("%s failed: %s", child.member.name, error)
        child.member.error = redact(str(error))
        write_members(self._folder, self._members)

    def result(self) -> Study:
        return Study(self.location, self._members)

    def _make_transfers(
        self, group: Sequence[tuple[StudyMember, Job]]
    ) -> Iterator[TransferExperiment]:
        """Try on a model the witnesses of each run that differs from one of its own only in the model."""
        for member, job in group:
            keys = job.model_dump(include=_MODEL_KEYS)
            for source in self._members:
                is_alike = source.values | {"model": None} == member.values | {"model": None}
                if is_alike and not (source.error or member.error):
                    yield TransferExperiment(RunResults(f"{self.location}/{source.name}"), keys)

    def _validate_sweeps(self, group: Sequence[tuple[StudyMember, Job]]) -> Iterator[_MemberSweep]:
        for member, job in group:
            placed = job.model_copy(update={"out": f"{self.location}/{member.name}"})
            defaults, tries = self._find_sibling_defaults(member), self._find_default_tries()
            request = RunRequest(placed, defaults=defaults, default_tries=tries)
            sweep = _MemberSweep(member, request)
            try:
                sweep.validate_once()
            except (InputError, RunError) as error:
                self.handle_child_error(sweep, error)
            else:
                yield sweep

    def _read_manifest(self, member: StudyMember) -> Manifest | None:
        with suppress(InputError):  # it is reported when its run is opened
            return read_manifest(open_folder(f"{self.location}/{member.name}"))
        return None

    def _find_sibling_defaults(self, member: StudyMember) -> dict[str, Any] | None:
        """Find the defaults of a run that differs only in its seed, as the two will be averaged."""
        unseeded = member.job | {"seed": None}
        siblings = (
            manifest
            for other, manifest in zip(self._members, self._stored, strict=True)
            if manifest and other.job | {"seed": None} == unseeded
        )
        return next((manifest.defaults for manifest in siblings), None)

    def _find_default_tries(self) -> Tries | None:
        """Find the default budget of the runs so far, as more search would pass for a setting's doing."""
        kept = (manifest.identity.get("tries") for manifest in self._stored if manifest)
        return next((Tries(**tries) for tries in kept if tries), None)


def _rank_demands(sweep: SweepExperiment) -> tuple[str, int]:
    # An engine that was loaded for the longest input serves the shorter ones too.
    assert sweep.replica_spec is not None
    return sweep.replica_spec.loader.engine, -sweep.replica_spec.loader.longest


def _unify_dtype(jobs: Sequence[Job], stored: Sequence[str | None]) -> list[Job]:
    """Replace `auto` by the dtype of the study's runs so far, or else that of its largest model.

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
    jobs = _unify_dtype([variant.job for variant in variants], [None] * len(variants))
    for member, job in zip(_name_members(variants), jobs, strict=True):
        run: dict[str, Any] = {"name": member.name, "values": member.values}
        try:
            runs.append(run | {"plan": estimate(make_plan(job)), "error": None})
        except InputError as error:
            runs.append(run | {"plan": None, "error": str(error)})
    costs = ("model_tokens", "gpu_hours", "core_hours")
    names = ("pairs", *costs, *(f"{cost}_at_most" for cost in costs))
    totals = {name: sum(run["plan"][name] for run in runs if run["plan"]) for name in names}
    return {"runs": runs, **totals}


def _name_members(
    variants: Sequence[Variant], earlier: Sequence[StudyMember] = ()
) -> list[StudyMember]:
    """Name each run's folder. It is kept when values are added, or a key is newly varied."""
    members: list[StudyMember] = []
    shown = shorten_paths([variant.values for variant in variants])
    for variant, values, proposal in zip(variants, shown, _propose_names(shown), strict=True):
        job, whole = (
            make_job_record(variant.job),
            digest(json.dumps(variant.values, sort_keys=True).encode()),
        )
        taken = {member.name.casefold() for member in members}
        reserved = taken | {member.name.casefold() for member in earlier}
        same_values = (member.name for member in earlier if member.values_digest == whole)
        same_job = (
            member.name
            for member in earlier
            if member.values.keys() != values.keys() and make_job_record(Job(**member.job)) == job
        )
        kept = (name for name in chain(same_values, same_job) if name.casefold() not in taken)
        numbered = chain([proposal], (f"{proposal}-{number}" for number in count(2)))
        fresh = (name for name in numbered if name.casefold() not in reserved)
        members.append(StudyMember(next(chain(kept, fresh)), values, job, values_digest=whole))
    return members


def _propose_names(values: Sequence[dict[str, Any]]) -> Iterator[str]:
    keys = list(values[0])
    for labels in zip(
        *(make_labels([varied[key] for varied in values]) for key in keys), strict=True
    ):
        safe = (re.sub(r"[^A-Za-z0-9.+-]+", "_", label).strip("_.") for label in labels)
        parts = (f"{key}={text[:_LONGEST_LABEL]}" for key, text in zip(keys, safe, strict=True))
        yield ",".join(parts)[:_LONGEST_NAME]
