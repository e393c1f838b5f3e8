"""What `sweeper run` is given: a job, or a run folder whose job it is."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sweeper.config.job import LONGEST_FAST_K, Job
from sweeper.config.job_file import JobSource, load_job
from sweeper.config.record import read_job, restore_job
from sweeper.core.errors import InputError
from sweeper.core.privacy import is_local
from sweeper.search.effort import Tries
from sweeper.store.folder import describe_error, open_folder
from sweeper.store.kinds import KINDS
from sweeper.store.reader import StoredRun, read_run
from sweeper.store.study import refuse_a_study

if TYPE_CHECKING:
    from sweeper.model.in_memory import ModelDescription


@dataclass(frozen=True)
class RunRequest:
    """A job, with the run that it was read from and whatever a caller has supplied in Python."""

    job: Job
    origin: StoredRun | None = None
    """The run that the job was read from, to be resumed or repeated."""
    reads_source: bool = True
    """False where the origin's own pairs are wanted."""
    loaded: "ModelDescription | None" = None
    records: Sequence[Any] | None = None
    """The caller's pairs, in place of the file's rows."""
    defaults: Mapping[str, Any] | None = None
    """For a new run in a study: those of a run that differs from it only in its seed."""
    default_tries: Tries | None = None
    """For a new run in a study: the default budget that its other runs got."""


def require_out(job: Job) -> str:
    if job.out is None:
        raise InputError("Say where the run goes: --out DIR, or 'out' in the job.")
    return job.out


def is_folder_name(name: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(name) or os.path.isdir(os.path.expanduser(name))


def check_model_is_here(model: str, run: str | os.PathLike[str]) -> None:
    if is_local(model) and not os.path.isdir(os.path.expanduser(model)):
        raise InputError(f"The model of {run} is not in {model}. Add --model FOLDER.")


def make_request(
    source: JobSource, overrides: Mapping[str, Any], kind: str = "sweep"
) -> RunRequest:
    """Read a job, or the job of a run folder that holds a sweep or a run of this `kind`."""
    if not isinstance(source, str | os.PathLike) or not is_folder_name(source):
        return RunRequest(load_job(source, overrides))
    try:
        origin = read_run(open_folder(source))
    except OSError as error:
        raise InputError(f"Cannot read {source}: {describe_error(error)}.") from None
    if origin is None:
        refuse_a_study(open_folder(source))
        raise InputError(
            f"{source} is neither a job file nor a run folder: it has no manifest.json."
        )
    if (its_kind := origin.manifest.kind) not in ("sweep", kind):
        raise InputError(f"{source} {KINDS[its_kind].how_to_resume}")
    replaced: dict[str, Any] = {}
    if its_kind != kind:  # a sweep's budget means something else there, and its ladder nothing
        replaced["budget"] = None
        if read_job(origin.manifest).ladder:
            replaced |= {
                "strategy": "fast",
                "max_k": min(max(origin.manifest.lengths), LONGEST_FAST_K),
            }
    job = restore_job(origin.manifest, {"out": source, **replaced, **overrides})
    if "model" not in overrides:
        check_model_is_here(job.model, source)
    return RunRequest(
        job, origin, any(key.split(".")[0] in ("pairs", "limit") for key in overrides)
    )
