"""What runs and models are called in a report."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from sweeper.core.errors import InputError
from sweeper.core.privacy import redact
from sweeper.report.aggregates import Decoder, ReportedRun
from sweeper.report.section import Section
from sweeper.report.style import choose_colour
from sweeper.results.run import RunResults
from sweeper.store.manifest import Manifest

_IN_THE_HEADING = 3  # models
_HOMES = ("home", "Users")


def name_subjects(
    runs: Sequence[RunResults], decode: Decoder | None = None, labels: Sequence[str] = ()
) -> list[ReportedRun]:
    """Name each run by its label, or else by its model, with its folder if that is needed."""
    if labels and not len(runs) == len(labels) == len({*labels} - {""}):
        raise InputError(f"Give a different --label for each run, or none: there are {len(runs)}.")
    names = _name_folders([_resolve_path(run.location) for run in runs])
    titles = models = [name_model_of(run, brief=True) for run in runs]
    if len(set(models)) < len(models):
        titles = [
            name if model in name or name == Path(model).stem else f"{name} ({model})"
            for name, model in zip(names, models, strict=True)
        ]
    titles = titles if len(set(titles)) == len(titles) else names
    return [
        ReportedRun(name, run, decode, title, name_model_of(run), choose_colour(place))
        for place, (name, run, title) in enumerate(zip(names, runs, labels or titles, strict=True))
    ]


def format_folder_name(location: str) -> str:
    """Return a folder's name without its path."""
    return redact(_resolve_path(location).name)


def _resolve_path(location: str) -> PurePath:
    return PurePath(location) if "://" in location else Path(location).resolve()


def _name_folders(paths: Sequence[PurePath]) -> list[str]:
    """Return each folder's name.

    Namesakes get the folder above in front, and failing that a number.
    """
    if len(set(paths)) < len(paths):
        raise InputError("The same run is named twice.")
    names = [redact(path.name) for path in paths]
    for place, path in enumerate(paths):
        is_shared = sum(other.name == path.name for other in paths) > 1
        if is_shared and path.parent.parent.name not in _HOMES:
            names[place] = redact(f"{path.parent.name}/{path.name}".lstrip("/"))
    return number_namesakes(names)


def number_namesakes(names: Sequence[str]) -> list[str]:
    """Tell equal names apart by their order."""
    return [
        f"{name} ({names[:place].count(name) + 1})" if names.count(name) > 1 else name
        for place, name in enumerate(names)
    ]


def format_heading_models(subjects: Sequence[ReportedRun], sections: Sequence[Section]) -> str:
    """Name the models of a report, for its heading."""
    names = [name_model_of(subject.run) for subject in subjects if not subject.is_imported]
    names = list(dict.fromkeys(names + [section.model for section in sections if section.model]))
    if names[_IN_THE_HEADING:]:
        names[_IN_THE_HEADING - 1 :] = [f"{len(names) - _IN_THE_HEADING + 1} more models"]
    if tables := [name_model_of(subject.run) for subject in subjects if subject.is_imported]:
        several = f"the models of {len(tables)} imported tables"
        names.append(several if tables[1:] else f"the model of {tables[0]}")
    *others, last = names or ["the model"]
    return f"{', '.join(others)} and {last}" if others else last


def name_model_of(run: RunResults, *, brief: bool = False) -> str:
    """Name a run's model. An imported run knows only the name of its table."""
    if run.stored.manifest.is_imported:
        return format_source(run.stored.manifest.imported_from or "")
    return describe_model(run.stored.manifest, brief=brief)


def describe_model(manifest: Manifest, *, brief: bool = False) -> str:
    """Return the model's name.

    One that was in memory may have been changed, so it is not called its source.
    """
    model = manifest.model
    name = _take_last_part(model.name) if brief else format_source(model.name)
    return f"an in-memory model loaded from {name}" if model.in_memory else name


def describe_weights(manifest: Manifest) -> str:
    """Return the model's name with a hash of its weights, which is a revision only for a model on the hub."""
    model = manifest.model
    if model.in_memory or is_folder(model.name):
        return f"{describe_model(manifest)} (fingerprint {model.revision[:12]})"
    return str(manifest.identity["model"])


def format_source(source: str) -> str:
    """Return a hub id as it is, and a folder without its path."""
    return _take_last_part(source) if is_folder(source) else source


def is_folder(source: str) -> bool:
    """Whether a name that a run has recorded is a path."""
    # Unlike `is_local`, it does not look at the disk: a report must not depend on where it is made.
    return source.startswith(("/", ".", "~"))


def _take_last_part(source: str) -> str:
    return source.rstrip("/").rpartition("/")[2]
