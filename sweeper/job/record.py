"""A job as a run folder keeps it: what makes it the same job, and reading it back."""

import os
import re
from collections.abc import Mapping
from typing import Any

from sweeper.job.config import Job
from sweeper.job.jobfile import load_job

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_PATHS = (
    ("model",),
    ("search_path",),
    ("pairs", "file"),
    ("pairs", "corpus"),
    ("pairs", "dataset", "path"),
)


def record_of(job: Job) -> dict[str, Any]:
    """With absolute paths, so that the run resumes from any working directory."""
    record = job.model_dump(mode="json", exclude={"address", "retry_failed"})
    own_search = any(":" in rung.method for rung in job.ladder or ())
    record["search_path"] = (job.search_path or ".") if own_search else None
    for *parents, key in _PATHS:
        section = record
        for name in parents:
            section = section[name] or {}
        if section.get(key) and os.path.exists(path := os.path.expanduser(section[key])):
            section[key] = os.path.abspath(path)
    return record


def job_of(manifest: Mapping[str, Any], overrides: Mapping[str, Any]) -> Job:
    # A folder from someone else must not be able to switch on remote code.
    fixed = {"budget": manifest["budget"], "trust_remote_code": False, "retry_failed": False}
    return load_job({**manifest["job"], **fixed}, overrides)


def input_paths(record: Mapping[str, Any] | None) -> list[str | None]:
    pairs = record["pairs"] if record else {}
    return [pairs.get("file"), pairs.get("corpus"), (pairs.get("dataset") or {}).get("path")]


def job_identity(job: Job) -> dict[str, Any]:
    """The part of a run's identity that needs no model."""
    rungs = [_exponents_as_numbers(rung.model_dump()) for rung in job.ladder or ()]
    return {
        "seed": job.seed,
        "strategy": rungs or job.strategy,
        "min_margin": job.min_margin,
        **{f"prompt.{key}": value for key, value in job.prompt.resolved().items()},
        **{f"goal.{key}": value for key, value in job.goal},
        "max_k": job.max_k,
    }


def _exponents_as_numbers(value: Any) -> Any:
    """Format 1 holds a job file's 1e-3 as text."""
    if isinstance(value, dict):
        return {key: _exponents_as_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_exponents_as_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def stored_identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A key that is newer than the run takes the value that the run's own job gives it today."""
    identity, today = dict(manifest["identity"]), job_identity(load_job(manifest["job"]))
    if isinstance(identity["strategy"], list):  # rungs can gain keys too
        del identity["strategy"]
    return today | identity


def asks_for_texts(manifest: Mapping[str, Any]) -> bool:
    return bool(manifest["job"]) and load_job(manifest["job"]).asks_for_texts
