"""LoRA adapters, through peft."""

import importlib.util
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers import modeling_utils

from sweeper.core.errors import InputError
from sweeper.engines.shortcuts import replaced
from sweeper.model.files import ADAPTER_CONFIG, ModelSource

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def check_adapter(adapter: ModelSource) -> None:
    path = adapter.find(ADAPTER_CONFIG)
    check_settings(adapter.name, json.loads(path.read_text()) if path else {})
    if importlib.util.find_spec("peft") is None:
        raise InputError(
            f"'{adapter.name}' holds a LoRA adapter, which needs peft. From the project's folder: "
            'pip install ".[peft]"'
        )


def check_settings(name: str, config: Mapping[str, Any]) -> None:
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


@contextmanager
def loading_only_the_base() -> Iterator[None]:
    """transformers would apply an adapter that lies beside it, and not report the base's faults."""
    with replaced(
        [(modeling_utils, "maybe_load_adapters", lambda name, *_, **__: (None, name, {}))]
    ):
        yield


def with_adapter(model: Any, adapter: ModelSource) -> Any:
    """Not merged: in half precision, that would round a part of the adapter away."""
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision)
    return adapted.get_base_model()
