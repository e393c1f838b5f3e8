"""Checks, fetches and applies LoRA adapters, through peft."""

import importlib.util
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import modeling_utils

from sweeper.core.errors import InputError
from sweeper.engines.patching import patch_attributes
from sweeper.model.source import ADAPTER_CONFIG, ModelSource

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# The axis that runs over tokens, in what peft saves under the input or the output layer.
_TOKEN_AXES = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_embedding_A": 1,
    "lora_B.weight": 0,
}


def check_adapter(adapter: ModelSource) -> None:
    """Refuse an adapter that is not plain LoRA, or any adapter if peft is not installed."""
    check_settings(adapter.name, _read_settings(adapter))
    if importlib.util.find_spec("peft") is None:
        raise InputError(
            f"'{adapter.name}' holds a LoRA adapter, which needs peft. From the project's folder: "
            'pip install ".[peft]"'
        )


def check_settings(name: str, config: Mapping[str, Any]) -> None:
    """Refuse a peft configuration that is not plain LoRA on a causal language model."""
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(
            f"The adapter '{name}' is for {config['task_type']}, so with it the model is not "
            "a causal language model."
        )
    # Other kinds act on the input or on only a part of it, and not just inside the layers.
    if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens"):
        raise InputError(
            f"The adapter '{name}' is not plain LoRA. Merge it into its base and save that."
        )


def fetch_adapter(adapter: ModelSource) -> Path:
    """Find the file of an adapter's weights, and download it if need be."""
    if (path := next(filter(None, map(adapter.find, WEIGHT_FILES)), None)) is None:
        raise InputError(f"The adapter '{adapter.name}' has no weights that can be found.")
    return path


def resize_embeddings(model: Any, adapter: ModelSource) -> None:
    """Give the base as many rows as it had in training. New ones are NaN until the adapter loads."""
    before = len(model.get_input_embeddings().weight)
    if (rows := _count_trained_rows(model, adapter)) == before:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[before:] = torch.nan


def missing_rows_error(adapter: ModelSource, tokens: str) -> InputError:
    return InputError(
        f"The adapter '{adapter.name}' adds {tokens} to its base, but its files lack their rows of "
        "the input or output embeddings, which would be random. Save it again with "
        "save_pretrained(..., save_embedding_layers=True)."
    )


def _read_settings(adapter: ModelSource) -> dict[str, Any]:
    path = adapter.find(ADAPTER_CONFIG)
    return dict(json.loads(path.read_bytes())) if path else {}


def _count_trained_rows(model: Any, adapter: ModelSource) -> int:
    """Count the embedding's rows in training, which may be padded beyond the tokenizer's."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = {name: layer for name, layer in model.named_modules() if layer in (embedding, head)}
    saved = modeling_utils.load_state_dict(str(fetch_adapter(adapter)), map_location="meta")
    for name, layer in layers.items():
        for ending, axis in _TOKEN_AXES.items():
            tensor = saved.get(f"base_model.model.{name}.{ending}")
            if tensor is not None and tensor.shape[axis] != len(layer.weight):
                return int(tensor.shape[axis])
    trained = _read_settings(adapter).get("trainable_token_indices") or []
    lists = trained.values() if isinstance(trained, dict) else [trained]
    return max([len(embedding.weight), *(token + 1 for tokens in lists for token in tokens)])


@contextmanager
def skip_bundled_adapter() -> Iterator[None]:
    """Stop transformers from applying an adapter in the base's folder, which hides its faults."""
    with patch_attributes(
        [(modeling_utils, "maybe_load_adapters", lambda name, *_, **__: (None, name, {}))]
    ):
        yield


def apply_adapter(model: Any, adapter: ModelSource) -> Any:
    """Apply the adapter, unmerged: in half precision, merging would round a part of it away."""
    from peft import PeftModel

    before = len(model.get_input_embeddings().weight)
    resize_embeddings(model, adapter)
    rows = len(model.get_input_embeddings().weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision)
    model = adapted.get_base_model()
    if rows > before and not _fills_rows(model, range(before, rows)):
        raise missing_rows_error(adapter, f"the token ids {before} to {rows - 1}")
    return model


@torch.no_grad()
def _fills_rows(model: Any, rows: range) -> bool:
    """Tell whether the adapter gave the new rows values.

    It runs the layers, since peft has several ways to wrap them, tied or not.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    vectors = embedding(torch.tensor(rows, device=embedding.weight.device))
    logits = head(head.weight.new_ones(1, head.weight.shape[1]))
    return not (vectors.isnan().any() or logits.isnan().any())
