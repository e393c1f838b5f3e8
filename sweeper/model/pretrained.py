"""Inspects a model without its weights, and loads its tokenizer and its weights."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from sweeper.core.errors import InputError, first_line
from sweeper.engines.families import find_family
from sweeper.engines.tensor_parallel.comm import ProcessGroup
from sweeper.engines.tensor_parallel.sharding import load_only_shard
from sweeper.model import adapters
from sweeper.model.decoding import (
    Decoding,
    check_attention,
    check_configuration,
    not_causal_error,
    read_decoding,
)
from sweeper.model.hub import explain_disk_error, fall_back_to_cache, retry_transient
from sweeper.model.shape import Shape, measure_shape
from sweeper.model.source import WEIGHT_FILES, ModelSource, pin_source

_FULL_PRECISION_UP_TO = 10**9  # parameters
_TOKENIZER_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model before its weights are loaded."""

    source: ModelSource
    """Pinned, so that every replica loads the same files."""
    fingerprint: str
    """The hub's commit, or a hash of a folder's files."""
    shape: Shape
    decoding: Decoding = field(default_factory=Decoding)
    with_images: bool = False
    """Whether it loads only as an image-text model."""
    probe: tuple[float, ...] | None = None
    """For a model in memory, whose fingerprint is of its weights: its answer to a fixed input."""
    probe_tolerance: float | None = None
    """How far each number of an unchanged model's `probe` may be from this one's."""

    def dtype(self, wanted: str) -> str:
        """Resolve `auto` from the model alone, so that a run can resume on other hardware."""
        if wanted != "auto":
            return wanted
        return "float32" if self.shape.parameters <= _FULL_PRECISION_UP_TO else "bfloat16"


def _silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    if not os.isatty(2):
        transformers.logging.disable_progress_bar()


@contextmanager
def _guard_loading(source: ModelSource, part: str) -> Iterator[None]:
    """Load quietly, from the cache if the hub is down, and explain any failure."""
    _silence_transformers()
    # Or transformers would post the id of a model with no safetensors to a conversion service.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    with fall_back_to_cache(source.name), _as_input_error(source, part):
        yield


@contextmanager
def _as_input_error(source: ModelSource, part: str) -> Iterator[None]:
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
        why = explain_disk_error(error) or first_line(error)
        raise InputError(
            f"Cannot load the {part} of the model '{source.name}'{at}: {why}"
        ) from None


@retry_transient
def inspect_model(source: ModelSource) -> ModelFacts:
    """Pin a model, check that it is causal, and measure it, without loading its weights."""
    with _guard_loading(source, "configuration"):
        source, fingerprint = pin_source(source)
        config = AutoConfig.from_pretrained(source.name, **source.options)
        check_configuration(source, config)
        with torch.device("meta"):
            model = _choose_auto_class(config).from_config(
                config, trust_remote_code=source.trust_remote_code
            )
        if source.adapter is None:
            shape = measure_shape(model)
        else:
            adapters.check_adapter(source.adapter)
            adapters.resize_embeddings(model, source.adapter)
            # Neither a plan nor vLLM knows an adapter's layers.
            shape = replace(measure_shape(model), sharded_parameters=0, shares_with_vllm=False)
            _check_added_tokens(source, source.adapter, shape.embedding_rows)
        with_images = _choose_auto_class(config) is AutoModelForImageTextToText
        return ModelFacts(source, fingerprint, shape, read_decoding(source, config), with_images)


def _check_added_tokens(source: ModelSource, adapter: ModelSource, rows: int) -> None:
    """Refuse an adapter whose tokenizer has gained tokens that have no row."""
    if not adapter.find(_TOKENIZER_CONFIG):
        return
    rowless = {text for text, token in load_tokenizer(source).get_vocab().items() if token >= rows}
    if rowless and any(map(source.find, (_TOKENIZER_CONFIG, "tokenizer.json"))):
        # Some bases have such tokens themselves, and never use them.
        rowless -= load_tokenizer(replace(source, adapter=None)).get_vocab().keys()
    if rowless:
        raise adapters.missing_rows_error(adapter, f"tokens such as {min(rowless)!r}")


def _choose_auto_class(config: Any) -> Any:
    """Choose the transformers class that loads a configuration.

    Some image-text checkpoints are not listed as causal models, though without an image they are.
    """
    is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if with_images and not is_listed else AutoModelForCausalLM


@retry_transient
def load_tokenizer(source: ModelSource) -> Any:
    with _guard_loading(source, "tokenizer"):
        if source.adapter and source.adapter.find(_TOKENIZER_CONFIG):
            source = source.adapter  # training may have given it a chat template
        tokenizer = AutoTokenizer.from_pretrained(source.name, **source.options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
        raise InputError(f"The model '{source.name}' has no tokenizer files.")
    return tokenizer


@retry_transient
def fetch_weights(source: ModelSource) -> None:
    """Download the weights once, so that replicas neither race for them nor wait on a paid GPU."""
    with _guard_loading(source, "weights"):
        if source.adapter:
            adapters.fetch_adapter(source.adapter)
        if (path := next(filter(None, map(source.find, WEIGHT_FILES)), None)) is None:
            raise InputError(f"The model '{source.name}' has no weights that can be found.")
        if path.suffix == ".json":
            shards = set(json.loads(path.read_text())["weight_map"].values())
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(source.fetch, shards))


@retry_transient
def build_without_weights(source: ModelSource, dtype: str) -> Any:
    """Build the model with its weights on the meta device, for another library's to replace."""
    from accelerate import init_empty_weights

    with _guard_loading(source, "configuration"), init_empty_weights(include_buffers=False):
        config = AutoConfig.from_pretrained(source.name, **source.options)
        return _choose_auto_class(config).from_config(
            config, dtype=getattr(torch, dtype), trust_remote_code=source.trust_remote_code
        )


@retry_transient
def load_model(
    source: ModelSource, dtype: str, group: ProcessGroup | None = None, **placement: Any
) -> Any:
    """Load the frozen model, or on the CPU one rank's shard of it.

    `placement` is `device_map` and `max_memory`, as transformers has them.
    """
    with _guard_loading(source, "weights"), ExitStack() as stack:
        if group is not None:
            stack.enter_context(load_only_shard(group))
        if source.adapter is not None:
            stack.enter_context(adapters.skip_bundled_adapter())
        config = AutoConfig.from_pretrained(source.name, **source.options)
        model, report = _choose_auto_class(config).from_pretrained(
            source.name,
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            **source.options,
            **placement,
        )
    if missing := sorted(report["missing_keys"]):  # transformers fills these in at random
        if model.get_submodule(missing[0].rpartition(".")[0]) is model.get_output_embeddings():
            raise not_causal_error(source, "its weights have no output layer")
        raise InputError(f"The weights of the model '{source.name}' lack {missing[0]}.")
    if source.adapter is not None:
        with _guard_loading(source.adapter, "adapter"):
            model = adapters.apply_adapter(model, source.adapter)
    model.eval().requires_grad_(False)
    if find_family(model) is None and group is None:
        check_attention(source, model)
    return model
