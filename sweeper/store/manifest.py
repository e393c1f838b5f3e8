"""What a run is: written once the pairs are, and compared on every resume."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.store import lease, parts
from sweeper.store.folder import Folder, reason

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PAIRS = "pairs.parquet"

Manifest = dict[str, Any]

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
        version = manifest["format_version"]
        newer = version > FORMAT_VERSION
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {reason(error)}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder}/{MANIFEST} is damaged, or is not a run's manifest.") from None
    if newer:
        raise InputError(
            f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade reachability-sweeper."
        )
    return manifest


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    folder.write(MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")


def check_vacant(folder: Folder) -> None:
    """Refuse a folder without a manifest in which a new run would overwrite or adopt files."""
    names = folder.names()
    if folder.names(parts.DIRECTORY) or (PAIRS in names and lease.DIRECTORY not in names):
        raise InputError(
            f"{folder} holds {PAIRS} or {parts.DIRECTORY}/, but no {MANIFEST}. Choose another --out."
        )


def stamped(fields: Mapping[str, Any]) -> Manifest:
    return {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        **fields,
        "libraries": _library_versions(),
    }


def create_run(folder: Folder, pairs: pl.DataFrame, fields: Mapping[str, Any]) -> Manifest:
    data = parts.to_parquet(pairs)
    manifest = stamped({**fields, "pairs_digest": parts.digest(data)})
    folder.write(PAIRS, data)
    write_manifest(folder, manifest)
    return manifest


def read_pairs(folder: Folder, manifest: Manifest) -> bytes:
    try:
        data = folder.read(PAIRS)
    except OSError as error:
        raise InputError(f"Cannot read {folder}/{PAIRS}: {reason(error)}.") from None
    if parts.digest(data) != manifest["pairs_digest"]:
        raise InputError(f"{folder}/{PAIRS} is damaged: its hash is not the manifest's.")
    return data


def check_kind(folder: Folder, manifest: Manifest, kind: str) -> None:
    if manifest["kind"] != kind:
        raise InputError(
            f"{folder} holds a run of another kind: {manifest['kind']}. Choose another --out."
        )


def check_same_job(folder: Folder, manifest: Manifest, identity: Mapping[str, Any]) -> None:
    stored, wanted = manifest["identity"], json.loads(json.dumps(identity))
    differences = [
        f"{key} was {_brief(stored.get(key))} and is now {_brief(wanted.get(key))}"
        for key in dict.fromkeys([*stored, *wanted])
        if stored.get(key) != wanted.get(key)
    ]
    if differences:
        raise InputError(
            f"{folder} holds a different job: {'; '.join(differences)}. Choose another --out."
        )


def check_budget(folder: Folder, manifest: Manifest, budget: int | None) -> None:
    stored = manifest["budget"]
    if (budget is None) != (stored is None) or (budget or 0) < (stored or 0):
        raise InputError(
            f"{folder} has a budget of {_brief(stored)}, and this job's is {_brief(budget)}. "
            "A budget can only rise."
        )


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
