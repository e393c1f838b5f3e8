"""Turns a job file and its overrides into a validated job, or into one clear message."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from sweeper.core.errors import InputError, suggestion
from sweeper.core.text import read_text
from sweeper.job.config import Job

MAX_BYTES = 1 << 20
MAX_DEPTH = 12
MAX_ALIASES = 50
MAX_VALUES = 200_000  # with aliases expanded

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_SOURCES = ("file", "corpus", "dataset")


JobSource = Job | Mapping[str, Any] | str | os.PathLike[str] | None


def load_job(
    source: JobSource = None,
    overrides: Mapping[str, Any] | None = None,
) -> Job:
    """`overrides` maps dotted keys to values, and wins over the source."""
    if isinstance(source, Job):
        data = source.model_dump(exclude_unset=True)
    elif source is None or isinstance(source, Mapping):
        data = _paths_as_text(copy.deepcopy(dict(source or {})))
    else:
        data = _read(Path(source))
    overrides = _paths_as_text(dict(overrides or {}))
    if overrides.get("model", model := data.get("model", Job().model)) != model:
        data.pop("revision", None)  # it names a commit of the other model
    for key, value in overrides.items():
        _override(data, key, value)
    if isinstance(data.get("ladder"), list):
        data["ladder"] = exponents_as_numbers(data["ladder"])
        if isinstance(source, str | os.PathLike):
            data.setdefault("search_path", str(Path(source).parent))
    try:
        return Job.model_validate(data)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0])) from None


def parse_yaml(text: str, where: str) -> Any:
    try:
        _check_size(text, where)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: not valid YAML: {str(error).splitlines()[0]}.") from None


class _Exponent(str):
    """Such as 1e-3 without quotes, which is text in YAML 1.1. A commit's name can look the same."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_yaml_float(self, node: yaml.ScalarNode) -> float:
        if re.fullmatch(r"[1-9]\d{0,2}\.000", node.value):
            problem = f"{node.value} may be a whole number or thousands; write it without the point"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_yaml_float(node)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        # YAML 1.1 would read 010 as eight, and 1:30 as ninety.
        text = node.value
        odd = ":" in text or (len(text) > 1 and text.startswith("0"))
        return text if odd else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_yaml_float)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_implicit_resolver("!exponent", _EXPONENT, list("+-.0123456789"))
_Loader.add_constructor("!exponent", lambda _, node: _Exponent(node.value))


def exponents_as_numbers(value: Any, among: type[str] = _Exponent) -> Any:
    """For a search's `params`, which have no declared types to say where a number is meant."""
    if isinstance(value, dict):
        return {key: exponents_as_numbers(item, among) for key, item in value.items()}
    if isinstance(value, list):
        return [exponents_as_numbers(item, among) for item in value]
    return float(value) if isinstance(value, among) and _EXPONENT.match(value) else value


def _check_size(text: str, where: str) -> None:
    """Works on the stream of events, so that nothing large is ever built."""
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = aliases = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES + 1  # what an alias inside its own anchor comes to
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before + 1
        elif isinstance(event, yaml.AliasEvent):
            aliases += 1
            values += sizes.get(event.anchor, 1)
        values += 1
        for count, limit, what in (
            (len(open_nodes), MAX_DEPTH, "levels of nesting"),
            (aliases, MAX_ALIASES, "aliases"),
            (values, MAX_VALUES, "values, counting what its aliases repeat"),
        ):
            if count > limit:
                raise InputError(f"{where} has more than {limit:,} {what}.")


def _read(path: Path) -> dict[str, Any]:
    data = parse_yaml(read_text(path, MAX_BYTES), str(path))
    if data is None:
        raise InputError(f"{path} is empty. To run the default job, name no job file.")
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a job file: it should hold lines of 'key: value'.")
    if isinstance(data.get("pairs"), str):
        data["pairs"] = {"file": data["pairs"]}
    # A path is looked for beside the job file first, then in the working directory.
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


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _paths_as_text(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _override(data: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = path = key.split(".")
    if path[0] == "pairs" and isinstance(data.get("pairs"), str):
        data["pairs"] = {"file": data["pairs"]}
    # An override replaces whatever in the file it would contradict.
    if path[0] == "pairs" and len(path) > 1 and path[1] in _SOURCES:
        old = data.get("pairs")
        kept = old.items() if isinstance(old, dict) and path[1] != "file" else ()
        data["pairs"] = {
            name: item for name, item in kept if name == path[1] or name not in _SOURCES
        }
    if key == "strategy":
        data.pop("ladder", None)
        if value == "paper":
            data.pop("budget", None)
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


def _explain(error: Any) -> str:
    path = [str(part) for part in error["loc"]]
    if path[:2] in (["prompt", "forbid"], ["prompt", "allow"]) and len(path) > 2:
        return (
            f"The job key '{path[0]}.{path[1]}' takes token ids and text in quotes; "
            f"got {repr(error['input'])[:60]}."
        )
    key = ".".join(path)
    if error["type"] in ("extra_forbidden", "invalid_key"):
        named = [part for part in path if not part.isdigit()]
        known = _keys(Job)
        elsewhere = [name for name in known if name.split(".")[-1] == path[-1]]
        siblings = [name.split(".")[-1] for name in known if name.split(".")[:-1] == named[:-1]]
        hint = f"Did you mean '{elsewhere[0]}'?" if elsewhere else suggestion(path[-1], siblings)
        return f"Unknown job key '{key}'. {hint}"
    if error["type"] == "missing":
        return f"The job key '{key}' is missing."
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        wrong = str(error["input"])[:60]
        return f"The job key '{key}' cannot be '{wrong}'. {suggestion(wrong, choices)}"
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] in ("model_type", "tuple_type"):
        message = "should be a list" if error["type"] == "tuple_type" else "should hold keys"
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return f"In the job{f' key {key!r}' if key else ''}: {message}."
    return f"The job key '{key}' {message}; got {repr(error['input'])[:60]}."


def _keys(annotation: Any) -> list[str]:
    """Every dotted key below a section."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [
            key
            for name, field in annotation.model_fields.items()
            for key in (name, *(f"{name}.{inner}" for inner in _keys(field.annotation)))
        ]
    return [key for argument in get_args(annotation) for key in _keys(argument)]
