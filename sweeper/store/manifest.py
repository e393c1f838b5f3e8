"""What a run is. docs/run-folder.md says what each key means."""

import json
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from sweeper.core.errors import InputError
from sweeper.store.folder import Folder, reason

FORMAT_VERSION = 2
MANIFEST = "manifest.json"

Manifest = dict[str, Any]

_DEFAULTS: Manifest = {
    **dict.fromkeys(("job", "tokenizer", "layout", "budget", "pairs_digest", "imported_path")),
    **dict.fromkeys(("run_id", "extends", "format_1", "template", "stop_ids", "alphabet")),
    "growth": 0,
}
"""What a key is in a manifest that lacks it."""
_LIBRARIES = (
    "reachability-sweeper",
    "torch",
    "transformers",
    "tokenizers",
    "ray",
    "vllm",
    "polars",
)


def read_manifest(folder: Folder) -> Manifest | None:
    """None if the folder holds no run yet."""
    try:
        manifest: Manifest = json.loads(folder.read(MANIFEST))
        if (version := manifest["format_version"]) <= FORMAT_VERSION:
            return _completed(manifest)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {reason(error)}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder}/{MANIFEST} is damaged, or is not a run's manifest.") from None
    raise InputError(
        f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}. "
        "Upgrade reachability-sweeper."
    )


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    folder.write(MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")


def new_manifest(kind: str, fields: Mapping[str, Any]) -> Manifest:
    return _completed(
        {
            "format_version": FORMAT_VERSION,
            "run_id": new_run_id(),
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "kind": kind,
            **fields,
            "libraries": _library_versions(),
        }
    )


def new_run_id() -> str:
    return secrets.token_hex(8)


def check_identity(folder: Folder, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    stored, wanted = json.loads(json.dumps([stored, wanted]))
    differences = [
        f"{key} was {_brief(stored.get(key))} and is now {_brief(wanted.get(key))}"
        for key in dict.fromkeys([*stored, *wanted])
        if stored.get(key) != wanted.get(key)
    ]
    if differences:
        raise DifferentJob(folder, "; ".join(differences))


def with_todays_libraries(manifest: Manifest) -> Manifest:
    """A run that goes on under other versions names those too."""
    had = manifest["libraries"]
    known = {name: own.split(", then ") for name, own in had.items()}
    return manifest | {
        "libraries": had
        | {
            name: ", then ".join(dict.fromkeys([*known.get(name, ()), version]))
            for name, version in _library_versions().items()
        }
    }


class DifferentJob(InputError):
    def __init__(self, folder: Folder, difference: str) -> None:
        super().__init__(f"{folder} holds a different job: {difference}. Choose another --out.")
        self.difference = difference


def _completed(manifest: Manifest) -> Manifest:
    for key, default in _DEFAULTS.items():
        manifest.setdefault(key, default)
    manifest.setdefault("budgets", [manifest["budget"]])
    manifest.setdefault("states", [manifest["job"]["pairs"]["states"]] if manifest["job"] else [])
    if manifest["format_version"] == 1:
        manifest["format_1"] = {"budget": manifest["budget"], "files": None}
    return manifest


def _brief(value: Any) -> str:
    text = "not set" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 160 else f"{text[:160]}..."


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
