"""Tells one model from another: by a hash of its folder, or by its answers to fixed inputs."""

import hashlib
import logging
import math
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_CONFIGS = ("config.json", "adapter_config.json", "tokenizer.json")
_BLOCK_BYTES = 1 << 22
_SLOW_BYTES = 1 << 32


def model_files(folder: Path) -> list[Path]:
    """List the files that define the model: weights, configuration and tokenizer."""
    paths = sorted(folder.iterdir())
    return [
        path for path in paths if path.suffix in (".safetensors", ".bin") or path.name in _CONFIGS
    ]


def hash_folder(folder: Path) -> str:
    """Hash every byte, since an edit can change one weight. A process reads them only once."""
    files = model_files(folder.resolve())
    return _hash_files(tuple((path, _get_version(path.stat())) for path in files))


def _get_version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(64)
def _hash_files(files: tuple[tuple[Path, tuple[int, ...]], ...]) -> str:
    if (size := sum(version[0] for _, version in files)) > _SLOW_BYTES:
        log.info("Hashing the model's %.0f GB, which tells it from any other.", size / 1e9)
    digest = hashlib.sha256()
    for path, _ in files:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()[:40]


def behaves_as(model: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Compare the `probe` of two manifests' `model`, as far as both go.

    The smaller `probe_tolerance` holds, so a hook on either side makes the comparison strict.
    """
    tolerance = min(side.get("probe_tolerance") or math.inf for side in (model, other))
    both = zip(model.get("probe") or (), other.get("probe") or (), strict=False)
    return all(abs(ours - theirs) <= tolerance for ours, theirs in both)
