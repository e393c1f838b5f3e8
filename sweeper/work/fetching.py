"""Fills the caches, so that jobs can then run with no network."""

from collections.abc import Iterable, Iterator

from sweeper.job.config import Job
from sweeper.model.files import brief
from sweeper.model.source import fetch_weights
from sweeper.pairs.texts import fetch_dataset
from sweeper.planning.setting import make_setting


def fetch_all(jobs: Iterable[Job]) -> Iterator[str]:
    """A line for each thing, once it is there."""
    done: set[object] = set()
    for job in jobs:
        if (model := (job.model, job.revision)) not in done:
            facts = make_setting(job).facts
            fetch_weights(facts.source)
            yield f"The model {job.model} is ready, at {brief(facts.fingerprint)}."
        if (dataset := job.pairs.dataset) is not None and repr(dataset) not in done:
            fetch_dataset(dataset)
            yield f"The dataset {dataset.path} is ready."
        done |= {model, repr(dataset)}
