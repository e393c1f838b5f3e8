"""What a run is. docs/run-folder.md says what each key means."""

import json
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from sweeper.core.errors import InputError
from sweeper.store import local_paths, migrations
from sweeper.store.folder import Folder, reason

FORMAT_VERSION = 3
ENCODING_VERSION = 3
"""Raise it with any change to the ids that a text gets."""
MANIFEST = "manifest.json"

Manifest = dict[str, Any]

_DEFAULTS: Manifest = {
    **dict.fromkeys(("job", "tokenizer", "layout", "budget", "pairs_digest")),
    **dict.fromkeys(("run_id", "extends", "format_1", "template", "stop_ids", "alphabet")),
    "dataset_commit": None,
    "growth": 0,
    "encoding": ENCODING_VERSION,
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
    """None if the folder holds no run yet. Its `local_paths` are this machine's, not the folder's."""
    try:
        manifest: Manifest = json.loads(folder.read(MANIFEST))
        if (version := manifest["format_version"]) <= FORMAT_VERSION:
            manifest = _completed(manifest)
            if version < FORMAT_VERSION:
                migrations.migrate_manifest(manifest)
            else:
                manifest["local_paths"] = local_paths.recall(manifest["run_id"])
            return manifest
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
    local_paths.remember(manifest["run_id"], manifest["local_paths"])
    folder.write(MANIFEST, json.dumps(published(manifest), indent=2).encode() + b"\n")


def published(manifest: Manifest) -> Manifest:
    return {key: value for key, value in manifest.items() if key != "local_paths"}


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
    manifest.setdefault("defaults", {})
    manifest.setdefault("local_paths", {})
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
