"""Turns a job file and its overrides into a validated job, or into one clear message."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from sweeper.config.job import EXAM_TARGETS, READING_KEYS, Job
from sweeper.config.yaml_parser import parse_yaml
from sweeper.core.errors import InputError, format_suggestion
from sweeper.core.files import read_text

MAX_BYTES = 1 << 20
_SOURCES = ("file", "corpus", "dataset")
_PLAIN_MESSAGES = {
    "tuple_type": "should be a list",
    **dict.fromkeys(("model_type", "dict_type"), "should hold keys"),
    **dict.fromkeys(("int_parsing", "float_parsing"), "should be a number"),
}


JobSource = Job | Mapping[str, Any] | str | os.PathLike[str] | None


def load_job(
    source: JobSource = None,
    overrides: Mapping[str, Any] | None = None,
) -> Job:
    """Load and validate a job. `overrides` maps dotted keys to values, and wins over the source."""
    if isinstance(source, Job):
        data = source.model_dump(exclude_unset=True)
    elif source is None or isinstance(source, Mapping):
        data = _stringify_paths(dict(source or {}))
    else:
        data = resolve_paths(read_keys(Path(source)), Path(source))
    if "vary" in data:
        raise InputError("This job has 'vary', so it is a study. Run it with 'sweeper study'.")
    data = apply_overrides(data, overrides or {})
    has_judge = isinstance(data.get("goal"), dict) and data["goal"].get("judge")
    if (data.get("ladder") or has_judge) and isinstance(source, str | os.PathLike):
        data.setdefault("search_path", str(Path(source).parent))
    try:
        return Job.model_validate(data)
    except ValidationError as error:
        raise InputError(_explain_error(error.errors()[0])) from None


def apply_overrides(data: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a job's keys with the dotted `overrides` applied."""
    # Only the sections are copied, since a judge may hold a whole classifier.
    data, overrides = dict(_stringify_paths(data)), _stringify_paths(dict(overrides))
    if overrides.get("model", model := data.get("model", Job().model)) != model:
        data.pop("revision", None)  # it names a commit of the other model
    for key, value in overrides.items():
        _apply_override(data, key, value)
    return data


def read_keys(path: Path) -> dict[str, Any]:
    """Read a job file's keys, without validating them."""
    data = parse_yaml(read_text(path, MAX_BYTES), str(path))
    if data is None:
        raise InputError(f"{path} is empty. To run the default job, name no job file.")
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a job file: it should hold lines of 'key: value'.")
    return data


def resolve_paths(data: dict[str, Any], path: Path) -> dict[str, Any]:
    """Resolve a job's paths beside its file, if they exist there; others stay as they are."""
    if isinstance(data.get("pairs"), str):
        data["pairs"] = {"file": data["pairs"]}
    pairs = data["pairs"] if isinstance(data.get("pairs"), dict) else {}
    for section, key in (
        (pairs, "file"),
        (pairs, "corpus"),
        (data, "model"),
        (data, "search_path"),
    ):
        name = section.get(key)
        if isinstance(name, str) and name and os.path.exists(path.parent / name):
            section[key] = str(path.parent / name)
    return data


def _stringify_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stringify_paths(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _apply_override(data: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = path = key.split(".")
    if path[0] == "pairs" and isinstance(data.get("pairs"), str):
        data["pairs"] = {"file": data["pairs"]}
    # An override replaces whatever in the file it would contradict.
    if path[0] == "pairs" and len(path) > 1 and path[1] in _SOURCES:
        old = data.get("pairs")
        data["pairs"] = {
            name: item
            for name, item in (old.items() if isinstance(old, dict) else ())
            if _goes_with(path[1], name, item)
        }
    if key == "strategy":
        data.pop("ladder", None)
        if value == "paper":
            data.pop("budget", None)
    if key == "ladder" or (key, value) == ("strategy", "paper"):
        data.pop("max_k", None)
    if key == "ladder":
        data.pop("strategy", None)
    section = data
    for name in parents:
        if section.get(name) is None:
            section[name] = {}
        section = section[name]
        if not isinstance(section, dict):
            raise InputError(f"Cannot set '{key}': '{name}' has no keys of its own.")
    section[last] = value


def _goes_with(source: str, key: str, value: Any) -> bool:
    """Tell whether a key of `pairs` still applies once the pairs come from `source`."""
    if key == "wrapped":
        return source == "corpus"
    if key in READING_KEYS:
        return source != "dataset"
    if key == "targets":
        return source != ("corpus" if value in EXAM_TARGETS else "file")
    return key == source or (source != "file" and key not in _SOURCES)


def _explain_error(error: Any) -> str:
    """Turn one of pydantic's errors into a message about a job key."""
    path = [str(part) for part in error["loc"]]
    if path[:2] in (["prompt", "forbid"], ["prompt", "allow"]) and len(path) > 2:
        return (
            f"The job key '{path[0]}.{path[1]}' takes token ids and text in quotes; "
            f"got {repr(error['input'])[:60]}."
        )
    key = ".".join(path)
    if error["type"] in ("extra_forbidden", "invalid_key"):
        named = [part for part in path if not part.isdigit()]
        known = key_fields()
        elsewhere = [name for name in known if name.split(".")[-1] == path[-1]]
        siblings = [name.split(".")[-1] for name in known if name.split(".")[:-1] == named[:-1]]
        hint = (
            f"Did you mean '{elsewhere[0]}'?"
            if elsewhere
            else format_suggestion(path[-1], siblings)
        )
        return f"Unknown job key '{key}'. {hint}"
    if error["type"] == "missing":
        return f"The job key '{key}' is missing."
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        wrong = str(error["input"])[:60]
        return f"The job key '{key}' cannot be '{wrong}'. {format_suggestion(wrong, choices)}"
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    message = _PLAIN_MESSAGES.get(error["type"], message)
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return f"In the job{f' key {key!r}' if key else ''}: {message}."
    return f"The job key '{key}' {message}; got {repr(error['input'])[:60]}."


def key_fields(annotation: Any = Job, prefix: str = "") -> dict[str, FieldInfo]:
    """Map every dotted key below a section to its field."""
    fields: dict[str, FieldInfo] = {}
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            fields |= {prefix + name: field, **key_fields(field.annotation, f"{prefix}{name}.")}
    for argument in get_args(annotation):
        fields |= key_fields(argument, prefix)
    return fields
