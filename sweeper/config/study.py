"""A study file: a job with `vary`, which stands for one job for each combination of values."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from sweeper.config.job import Job
from sweeper.config.job_file import apply_overrides, load_job, read_keys, resolve_paths
from sweeper.core.errors import InputError

_MOST_RUNS = 1000
_SHARED = ("out", "address", "retry_failed")
_EXAMPLE = "such as vary: {seed: [0, 1]}"


@dataclass(frozen=True)
class Variant:
    """One run of a study."""

    values: dict[str, Any]
    """Those of the keys that are varied."""
    job: Job


def is_study(path: Path) -> bool:
    return "vary" in read_keys(path)


def load_study(path: Path, overrides: Mapping[str, Any]) -> list[Variant]:
    """Read a study file, and return a job for each combination of its varied values."""
    base = read_keys(path)
    vary = _check_vary(base.pop("vary", None))
    base.setdefault("search_path", str(path.parent))
    variants = []
    for combination in product(*vary.values()):
        values = dict(zip(vary, combination, strict=True))
        try:
            # A section comes before its keys, and a model before its revision.
            data = resolve_paths(apply_overrides(base, dict(sorted(values.items()))), path)
            _check_flags_keep(values, data, overrides)
            variants.append(Variant(values, load_job(data, overrides)))
        except InputError as error:
            named = ", ".join(f"{key}: {json.dumps(value)}" for key, value in values.items())
            raise InputError(f"For {named[:200]}: {error}") from None
    return variants


def _check_flags_keep(
    values: Mapping[str, Any], data: dict[str, Any], overrides: Mapping[str, Any]
) -> None:
    """Refuse flags that would change a key which the study varies."""
    # A flag can also drop a key, as --model drops a revision.
    before, after = (dict(_flatten_keys(keys)) for keys in (data, apply_overrides(data, overrides)))
    for key, value in before.items():
        is_varied = any(f"{key}.".startswith(f"{varied}.") for varied in values)
        if is_varied and (key, value) not in after.items():
            raise InputError(
                f"The study varies '{key}', so a flag cannot change it. Edit the file."
            )


def _check_vary(given: Any) -> dict[str, list[Any]]:
    vary = dict(_flatten_keys(given)) if isinstance(given, dict) else {}
    if not vary:
        raise InputError(f"A study needs 'vary', a map from job keys to lists, {_EXAMPLE}.")
    for key, values in vary.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"vary.{key} should be a list of values, {_EXAMPLE}.")
        if twice := [value for place, value in enumerate(values) if value in values[:place]]:
            raise InputError(f"vary.{key} has {twice[0]!r} twice.")
        if key in _SHARED:
            raise InputError(f"'{key}' is the same for a whole study, and cannot be varied.")
    if (count := math.prod(map(len, vary.values()))) > _MOST_RUNS:
        raise InputError(f"The study has {count:,} combinations; the most is {_MOST_RUNS:,}.")
    return vary


def _flatten_keys(keys: Mapping[Any, Any], lead: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, dict) and value:
            yield from _flatten_keys(value, f"{lead}{key}.")
        else:
            yield f"{lead}{key}", value
