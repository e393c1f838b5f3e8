"""Fills the caches, so that jobs can then run with no network."""

from collections.abc import Iterable, Iterator

from sweeper.data.hf_datasets import fetch_dataset
from sweeper.model.pretrained import fetch_weights, load_tokenizer
from sweeper.model.source import shorten_fingerprint
from sweeper.planning.request import RunRequest
from sweeper.planning.sampling import pin_dataset
from sweeper.planning.stored_model import find_model


def fetch_all(requests: Iterable[RunRequest]) -> Iterator[str]:
    """Download each model and data set, and yield a line once it is there."""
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
