"""What `sweeper run` is given: a job, or a run folder whose job it is."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sweeper.core.errors import InputError
from sweeper.core.privacy import is_local
from sweeper.job.config import LONGEST_FAST_K, Job
from sweeper.job.jobfile import JobSource, load_job
from sweeper.job.record import job_of
from sweeper.store.folder import open_folder, reason
from sweeper.store.stored import StoredRun, read_run
from sweeper.store.study import refuse_a_study

if TYPE_CHECKING:
    from sweeper.model.in_memory import Loaded

_NO_JOB = {
    "import": "was imported, and has no job. Give its table to --pairs.",
    "audit": "is an audit; 'sweeper audit' on the run that holds it resumes.",
    "controls": "holds controls; 'sweeper run' on the run that holds them resumes.",
    "explore": "holds an exploration; 'sweeper explore' resumes it.",
    "universal": "holds universal prompts; 'sweeper universal' resumes it.",
}


@dataclass(frozen=True)
class Request:
    job: Job
    origin: StoredRun | None = None
    """The run that the job was read from, to be resumed or repeated."""
    reads_source: bool = True
    """False where the origin's own pairs are wanted."""
    loaded: "Loaded | None" = None
    records: Sequence[Any] | None = None
    """The caller's pairs, in place of the file's rows."""
    defaults: Mapping[str, Any] | None = None
    """For a new run in a study: those of a run that differs from it only in its seed."""


def out_of(job: Job) -> str:
    if job.out is None:
        raise InputError("Say where the run goes: --out DIR, or 'out' in the job.")
    return job.out


def names_a_folder(name: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(name) or os.path.isdir(os.path.expanduser(name))


def check_model_is_here(model: str, run: str | os.PathLike[str]) -> None:
    if is_local(model) and not os.path.isdir(os.path.expanduser(model)):
        raise InputError(f"The model of {run} is not in {model}. Add --model FOLDER.")


def make_request(source: JobSource, overrides: Mapping[str, Any], kind: str = "sweep") -> Request:
    """A run folder may be a sweep, or of the `kind` that is wanted."""
    if not isinstance(source, str | os.PathLike) or not names_a_folder(source):
        return Request(load_job(source, overrides))
    try:
        origin = read_run(open_folder(source))
    except OSError as error:
        raise InputError(f"Cannot read {source}: {reason(error)}.") from None
    if origin is None:
        refuse_a_study(open_folder(source))
        raise InputError(
            f"{source} is neither a job file nor a run folder: it has no manifest.json."
        )
    if (its_kind := origin.manifest["kind"]) not in ("sweep", kind):
        raise InputError(f"{source} {_NO_JOB[its_kind]}")
    own: dict[str, Any] = {}
    if its_kind != kind:  # a sweep's budget means something else there, and its ladder nothing
        own["budget"] = None
        if origin.manifest["job"]["ladder"]:
            own |= {
                "strategy": "fast",
                "max_k": min(max(origin.manifest["lengths"]), LONGEST_FAST_K),
            }
    job = job_of(origin.manifest, {"out": source, **own, **overrides})
    if "model" not in overrides:
        check_model_is_here(job.model, source)
    return Request(job, origin, any(key.split(".")[0] in ("pairs", "limit") for key in overrides))
