"""What runs and models are called in a report."""

import os
from collections.abc import Sequence
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.report.section import Section
from sweeper.report.sums import Decoder, Subject
from sweeper.results.run import Run

_IN_THE_HEADING = 3  # models


def named(runs: Sequence[Run], decode: Decoder | None = None) -> list[Subject]:
    """A run is shown by its model where that tells it from the others, and else by its folder."""
    names = [Path(run.location).resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [run.location for run in runs]
    if len(set(names)) < len(names):
        raise InputError("The same run is named twice.")
    titles = models = [_last_part(model_of(run)) for run in runs]
    if len(set(models)) < len(models):
        titles = [
            name
            if len(set(models)) == 1 or model in name or name == Path(model).stem
            else f"{name} ({model})"
            for name, model in zip(names, models, strict=True)
        ]
    titles = titles if len(set(titles)) == len(titles) else names
    return [
        Subject(name, run, decode, title)
        for name, run, title in zip(names, runs, titles, strict=True)
    ]


def steered(subjects: Sequence[Subject], sections: Sequence[Section]) -> str:
    """The models of a report, for its heading."""
    names = [model_of(one.run) for one in subjects if not one.is_imported]
    names = list(dict.fromkeys(names + [model_name(own.model) for own in sections if own.model]))
    if names[_IN_THE_HEADING:]:
        names[_IN_THE_HEADING - 1 :] = [f"{len(names) - _IN_THE_HEADING + 1} more models"]
    if tables := [model_of(one.run) for one in subjects if one.is_imported]:
        several = f"the models of {len(tables)} imported tables"
        names.append(several if tables[1:] else f"the model of {tables[0]}")
    *others, last = names or ["the model"]
    return f"{', '.join(others)} and {last}" if others else last


def model_of(run: Run) -> str:
    """An imported run knows only the name of its table."""
    return model_name(run.manifest["model"]["name"] or run.manifest["imported_from"])


def model_name(source: str) -> str:
    """A hub id, or a folder without the way to it."""
    return _last_part(source) if is_folder(source) else source


def is_folder(source: str) -> bool:
    return os.path.isabs(source) or source.startswith(("/", ".", "~"))


def _last_part(source: str) -> str:
    return source.rstrip("/").rpartition("/")[2]
