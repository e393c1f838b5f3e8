"""Tells one model folder from another."""

import hashlib
import logging
import os
from functools import lru_cache
from pathlib import Path

log = logging.getLogger(__name__)

_NAMED = ("config.json", "adapter_config.json", "tokenizer.json")
_BLOCK_BYTES = 1 << 22
_SLOW_BYTES = 1 << 32


def model_files(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [
        path for path in paths if path.suffix in (".safetensors", ".bin") or path.name in _NAMED
    ]


def hash_folder(folder: Path) -> str:
    """Of every byte, since an edit can change a single weight. A process reads them only once."""
    return _hash(tuple((path, _version(path.stat())) for path in model_files(folder.resolve())))


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(64)
def _hash(files: tuple[tuple[Path, tuple[int, ...]], ...]) -> str:
    if (size := sum(version[0] for _, version in files)) > _SLOW_BYTES:
        log.info("Hashing the model's %.0f GB, which tells it from any other.", size / 1e9)
    digest = hashlib.sha256()
    for path, _ in files:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()[:40]
