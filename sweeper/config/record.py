"""A job as a run folder keeps it: what makes it the same job, and reading it back."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

from sweeper.config.job import Job
from sweeper.config.job_file import load_job
from sweeper.core.errors import InputError
from sweeper.core.privacy import PATH_KEYS, is_local, public_ladder, public_path, section_of
from sweeper.store.manifest import Manifest

_NEVER_FROM_A_FOLDER = {
    "trust_remote_code": False,
    "search_path": None,
    "address": None,
    "out": None,
    "retry_failed": False,
}
"""A folder may be someone else's, so it decides neither what code runs nor where."""


def find_local_paths(job: Job) -> dict[str, str]:
    """Find the absolute paths of what the job reads on this machine, by dotted key."""
    keys, paths = job.model_dump(mode="json"), {}
    for key in PATH_KEYS:
        section, name = section_of(keys, key)
        path = os.path.expanduser(section.get(name) or "")
        if is_local(path) or (name in ("file", "corpus") and os.path.exists(path)):
            paths[key] = os.path.abspath(path)
    if keys["ladder"] != public_ladder(keys["ladder"]):  # a search's parameters may be paths too
        paths["ladder"] = json.dumps(keys["ladder"])
    return paths


def make_job_record(job: Job) -> dict[str, Any]:
    """Return the job's keys, with only the last name of each local path."""
    record = job.model_dump(mode="json", exclude={"address", "retry_failed"})
    for key, path in find_local_paths(job).items():
        section, name = section_of(record, key)
        section[name] = public_ladder(section[name]) if key == "ladder" else public_path(path)
    return record | {"out": None, "search_path": None}


def read_job(manifest: Manifest) -> Job:
    """Return a run's job as its folder has it, to be looked at. `restore_job` gives one to run."""
    assert manifest.job is not None, "an imported run has no job"
    return load_job(manifest.job)


def restore_job_keys(manifest: Manifest) -> dict[str, Any]:
    """Return a run's job, with its paths in full where this machine knows them."""
    keys = copy.deepcopy(manifest.job or {})
    for key in PATH_KEYS:
        section, name = section_of(keys, key)
        if section.get(name) == public_path(path := manifest.local_paths.get(key, "")):
            section[name] = path
    if (
        public_ladder(ladder := json.loads(manifest.local_paths.get("ladder", "null")))
        == keys["ladder"]
    ):
        keys["ladder"] = ladder
    return keys


def restore_job(manifest: Manifest, overrides: Mapping[str, Any]) -> Job:
    """Restore a run's job. It may name code only if the `overrides` ask for that."""
    keys = restore_job_keys(manifest) | {"budget": manifest.budget, **_NEVER_FROM_A_FOLDER}
    job = load_job(keys, overrides)
    check_code_is_asked_for(job, overrides)
    return job


def check_code_is_asked_for(job: Job, overrides: Mapping[str, Any]) -> None:
    """Refuse a stored job that names code, unless the `overrides` name it too or say where it is."""
    for key, names in job.custom_code.items():
        if not (job.search_path or overrides.keys() & {key, key.partition(".")[0]}):
            raise InputError(
                f"This run's {key} calls {', '.join(names)}, and a run folder cannot ask for code "
                "to be imported. If you trust that code, add --set search_path=FOLDER with the "
                "folder that holds it, or give the job file."
            )


def list_input_paths(local_paths: Mapping[str, str]) -> list[str]:
    """List the files and folders that the pairs were read from."""
    return [path for key, path in local_paths.items() if key not in ("model", "ladder")]


def make_job_identity(job: Job) -> dict[str, Any]:
    """Return the part of a run's identity that needs no model."""
    return {
        "seed": job.seed,
        "strategy": public_ladder([rung.model_dump() for rung in job.ladder or ()]) or job.strategy,
        "min_margin": job.min_margin,
        **{f"prompt.{key}": value for key, value in job.prompt.resolved().items()},
        **{f"goal.{key}": value for key, value in job.goal.model_dump(mode="json").items()},
        "max_k": job.longest_fast_k,
    }


def read_identity(manifest: Manifest) -> dict[str, Any]:
    """Return a stored run's identity.

    A key that is newer than the run takes the value that the run's own job gives it today.
    """
    identity, today = dict(manifest.identity), make_job_identity(read_job(manifest))
    if isinstance(identity["strategy"], list):  # rungs can gain keys too
        del identity["strategy"]
    return today | identity


def asks_for_texts(manifest: Manifest) -> bool:
    return manifest.job is not None and read_job(manifest).asks_for_texts
