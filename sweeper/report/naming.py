"""What runs and models are called in a report."""

import os
from collections.abc import Sequence
from pathlib import Path

from sweeper.core.errors import InputError
from sweeper.report.sums import Decoder, Subject
from sweeper.results.run import Run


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
