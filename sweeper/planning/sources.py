"""Finds a job's model and data set, at the revisions that its run has pinned, and downloads them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sweeper.config.job import Dataset, Job
from sweeper.config.record import make_job_record, read_job
from sweeper.core.errors import InputError
from sweeper.data.hf_datasets import fetch_dataset, resolve_dataset
from sweeper.model.fingerprint import model_files
from sweeper.model.in_memory import describe_as_loaded
from sweeper.model.pretrained import ModelFacts, fetch_weights, inspect_model, load_tokenizer
from sweeper.model.source import ModelSource, shorten_fingerprint
from sweeper.planning.request import RunRequest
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


def pin_dataset(dataset: Dataset, stored: Manifest | None) -> Dataset:
    """Give a data set a commit as its revision. A run keeps its own, wherever the branch has moved."""
    is_the_same = stored and read_job(stored).pairs.dataset == dataset
    commit = stored.dataset_commit if stored and is_the_same else None
    return dataset.model_copy(update={"revision": commit or resolve_dataset(dataset)})


def fetch_all(requests: Iterable[RunRequest]) -> Iterator[str]:
    """Download each model and data set, and yield a line once it is in the cache."""
    done: set[object] = set()
    for request in requests:
        job, origin = request.job, request.origin
        if (model := (job.model, job.revision)) not in done:
            facts = find_model(job, origin.manifest if origin else None)
            load_tokenizer(facts.source)
            fetch_weights(facts.source)
            yield f"The model {job.model} is ready, at {shorten_fingerprint(facts.fingerprint)}."
        if (dataset := job.pairs.dataset) and request.reads_source and repr(dataset) not in done:
            fetch_dataset(pin_dataset(dataset, origin.manifest if origin else None))
            yield f"The dataset {dataset.path} is ready."
        done |= {model, repr(dataset)}
