"""Finds the model of a job, at the revision of the run that the job goes on with."""

from dataclasses import replace
from pathlib import Path

from sweeper.config.job import Job
from sweeper.config.record import make_job_record
from sweeper.core.errors import InputError
from sweeper.model.fingerprint import model_files
from sweeper.model.in_memory import describe_as_loaded
from sweeper.model.pretrained import ModelFacts, inspect_model
from sweeper.model.source import ModelSource
from sweeper.store.manifest import Manifest, ModelRecord
from sweeper.store.migrations import hash_samples


def find_model(job: Job, stored: Manifest | None) -> ModelFacts:
    """Find a job's model.

    `stored` is the manifest of the run to be resumed, which pins its revision.
    """
    source = ModelSource(job.model, job.revision, job.trust_remote_code)
    if stored and stored.model.in_memory:
        return _inspect_as_in_memory(source, stored.model)
    theirs, ours = (stored and stored.job) or {}, make_job_record(job)
    if stored and all(theirs.get(key) == ours[key] for key in ("model", "revision")):
        source = replace(source, revision=stored.model.revision)
    return inspect_model(source)


def has_revision(facts: ModelFacts, revision: str) -> bool:
    """Whether these are the files that a run has recorded, in whichever format."""
    if facts.fingerprint == revision or facts.probe is not None:
        return facts.fingerprint == revision
    source = facts.source
    parts = {part.name: part.revision for part in (source.adapter or source, source)}
    hashes = (commit or hash_samples(model_files(Path(name))) for name, commit in parts.items())
    return "+".join(hashes) == revision


def _inspect_as_in_memory(source: ModelSource, model: ModelRecord) -> ModelFacts:
    try:
        facts = describe_as_loaded(inspect_model(source), model.dtype)
        if facts.fingerprint != model.revision:
            raise InputError(f"The model '{source.name}' has other weights or tokens.")
    except InputError as error:
        raise InputError(
            "This run began with a model that was loaded in Python. Save that model and its "
            f"tokenizer with save_pretrained, and add --model FOLDER. {error}"
        ) from None
    return facts
