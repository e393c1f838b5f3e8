"""What can be known of a model without loading its weights, and loading them."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import cached_file

from sweeper.core.errors import InputError, first_line
from sweeper.engines.group import Group
from sweeper.engines.sharding import loading_only_a_shard
from sweeper.model.shape import Shape, shape_of

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FULL_PRECISION_UP_TO = 10**9  # parameters
_FINGERPRINT_SAMPLES = 256


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from: a hub id at a revision, or a folder."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class ModelFacts:
    source: ModelSource
    """Pinned, so that every replica loads the same files."""
    fingerprint: str
    """The hub's commit, or a hash of a folder's files."""
    shape: Shape

    def dtype(self, wanted: str) -> str:
        """`auto` depends on the model alone, so that a run can resume on other hardware."""
        if wanted != "auto":
            return wanted
        return "float32" if self.shape.parameters <= _FULL_PRECISION_UP_TO else "bfloat16"


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    if not os.isatty(2):
        transformers.logging.disable_progress_bar()


@contextmanager
def _explained(source: ModelSource, part: str) -> Iterator[None]:
    quiet_transformers()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub and each model's own code raise every kind
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The model '{source.name}' needs to run code of its own. If you trust that code, "
                "set trust_remote_code: true in the job."
            ) from None
        at = f" at revision '{source.revision}'" if source.revision else ""
        raise InputError(
            f"Cannot load the {part} of the model '{source.name}'{at}: {first_line(error)}"
        ) from None


def inspect_model(source: ModelSource) -> ModelFacts:
    with _explained(source, "configuration"):
        source, fingerprint = _pin(source)
        config = AutoConfig.from_pretrained(source.name, **source.options)
        with torch.device("meta"):
            model = _auto_class(config).from_config(
                config, trust_remote_code=source.trust_remote_code
            )
    text = config.get_text_config()
    masked = any("MaskedLM" in name for name in config.architectures or ())
    if config.is_encoder_decoder or (masked and not getattr(text, "is_decoder", False)):
        raise InputError(f"The model '{source.name}' is not a causal language model.")
    return ModelFacts(source, fingerprint, shape_of(model))


def _auto_class(config: Any) -> Any:
    """Some image-text checkpoints are not listed as causal models, though without an image they are."""
    is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if with_images and not is_listed else AutoModelForCausalLM


def _pin(source: ModelSource) -> tuple[ModelSource, str]:
    folder = Path(source.name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise InputError(f"The folder '{source.name}' holds no model: it has no config.json.")
        pinned = ModelSource(str(folder.resolve()), None, source.trust_remote_code)
        return pinned, _fingerprint(folder)
    if source.name.startswith(("/", ".", "~")):
        raise InputError(f"There is no model folder '{source.name}'.")
    commit = Path(
        str(cached_file(source.name, "config.json", revision=source.revision))
    ).parent.name
    return ModelSource(source.name, commit, source.trust_remote_code), commit


def _fingerprint(folder: Path) -> str:
    """Hashes evenly spaced blocks of each file: reading a 40B model whole would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin") or path.name in (
            "config.json",
            "tokenizer.json",
        ):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(1 << 16, size // _FINGERPRINT_SAMPLES)):
                    file.seek(start)
                    digest.update(file.read(1 << 16))
    return digest.hexdigest()[:40]


def load_tokenizer(source: ModelSource) -> Any:
    with _explained(source, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source.name, **source.options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
        raise InputError(f"The model '{source.name}' has no tokenizer files.")
    return tokenizer


def fetch_weights(source: ModelSource) -> None:
    """Download the weights once, so that the replicas of one machine do not race for them."""
    with _explained(source, "weights"):
        for name in _WEIGHT_FILES:
            path = cached_file(
                source.name,
                name,
                revision=source.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
            if path is None:
                continue
            if name.endswith(".json") and source.revision is not None:
                shards = set(json.loads(Path(path).read_text())["weight_map"].values())
                snapshot_download(source.name, revision=source.revision, allow_patterns=[*shards])
            return
    raise InputError(f"The model '{source.name}' has no weights that can be found.")


def load_model(
    source: ModelSource, dtype: str, group: Group | None = None, **placement: Any
) -> Any:
    """The frozen model, or on the CPU one rank's shard of it.

    `placement` is `device_map` and `max_memory`, as transformers has them.
    """
    with _explained(source, "weights"), ExitStack() as stack:
        if group is not None:
            stack.enter_context(loading_only_a_shard(group))
        config = AutoConfig.from_pretrained(source.name, **source.options)
        model, report = _auto_class(config).from_pretrained(
            source.name,
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            **source.options,
            **placement,
        )
    if missing := sorted(report["missing_keys"]):  # transformers fills these in at random
        raise InputError(f"The weights of the model '{source.name}' lack {missing[0]}.")
    return model.eval().requires_grad_(False)
