"""Finds a model's files, and pins the version of them that a run keeps to."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from sweeper.core.errors import InputError
from sweeper.model.fingerprint import hash_folder
from sweeper.model.hub import explain_disk_error, fall_back_to_cache, is_transient

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from: a hub id at a revision, or a folder."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    adapter: "ModelSource | None" = None
    """The LoRA adapter that is applied to it."""

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def find(self, name: str) -> Path | None:
        """Return one of its files, downloaded if need be, or None if it has no such file."""
        try:
            return self.fetch(name)
        except OSError as error:
            if is_transient(error) or explain_disk_error(error):
                raise
            return None

    def fetch(self, name: str) -> Path:
        """Return one of its files, downloaded if need be, or raise an OSError."""
        path = cached_file(self.name, name, revision=self.revision)
        if path is None:
            raise FileNotFoundError(f"it has no {name}")
        with open(path, "rb"):  # safetensors calls a file that it may not read missing
            return Path(path)


def pin_source(source: ModelSource) -> tuple[ModelSource, str]:
    """Return the source at its commit, and its fingerprint: for an adapter, `adapter+base`."""
    commits = re.fullmatch(r"([0-9a-f]{40})\+([0-9a-f]{40})", source.revision or "")
    pinned, fingerprint = _pin_repo(replace(source, revision=commits[1]) if commits else source)
    if (path := pinned.find(ADAPTER_CONFIG)) is None:
        return pinned, fingerprint
    if pinned.revision is None and any(map(pinned.find, WEIGHT_FILES)):  # the base lies beside it
        return replace(pinned, adapter=pinned), fingerprint
    config = json.loads(path.read_bytes())
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    try:
        if not name:
            raise FileNotFoundError
        with fall_back_to_cache(name):
            base, base_fingerprint = _pin_repo(
                replace(source, name=name, revision=commits[2] if commits else revision)
            )
    except (InputError, OSError) as error:
        if explain_disk_error(error):
            raise
        raise InputError(
            f"The adapter '{source.name}' names the base model {name!r}, which cannot be found. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
        ) from None
    return replace(base, adapter=pinned), f"{fingerprint}+{base_fingerprint}"


def shorten_fingerprint(fingerprint: str) -> str:
    """Shorten a fingerprint for display."""
    return "+".join(part[:12] for part in fingerprint.split("+"))


def _pin_repo(source: ModelSource) -> tuple[ModelSource, str]:
    folder = Path(source.name).expanduser()
    if folder.is_dir():
        if not any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
            raise InputError(f"The folder '{source.name}' holds no model: it has no {CONFIG}.")
        return replace(source, name=str(folder.resolve()), revision=None), hash_folder(folder)
    if source.name.startswith(("/", ".", "~")):
        raise InputError(f"There is no model folder '{source.name}'.")
    try:
        path = source.fetch(CONFIG)
    except OSError:
        if (adapter_config := source.find(ADAPTER_CONFIG)) is None:
            raise
        path = adapter_config
    return replace(source, revision=path.parent.name), path.parent.name
