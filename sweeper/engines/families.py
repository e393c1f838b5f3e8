"""What is known of each architecture. Any other causal model takes the general, padded path."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

WINDOW, SOFT_CAP = "sliding_window", "softcap"


@dataclass(frozen=True)
class Family:
    """Tokens meet only in causal attention, and a token's position comes from `position_ids`."""

    layers: str = "layers"
    """The decoder's list of layers."""
    projection: str = "self_attn.o_proj"
    """The module of a layer that takes the heads' outputs."""
    options: tuple[str, ...] = ()
    """What its layers may ask of attention. Any other option sends it to the general path."""
    norms_add_one: bool = False
    """Its RMS norms scale by one more than their weights."""
    plan: Mapping[str, str] | None = None
    """How its layers are split over a group, where transformers has no plan for it."""
    shares_with_vllm: bool = False
    """vLLM's weights are known to serve as its own."""


_WINDOWED = Family(options=(WINDOW,))
_GPT2_PLAN = {
    "h.*.attn.c_attn": "colwise_qkv",
    "h.*.attn.c_proj": "rowwise",
    "h.*.mlp.c_fc": "colwise",
    "h.*.mlp.c_proj": "rowwise",
}
_FALCON_PLAN = {
    "h.*.self_attention.query_key_value": "colwise",
    "h.*.self_attention.dense": "rowwise",
    "h.*.mlp.dense_h_to_4h": "colwise",
    "h.*.mlp.dense_4h_to_h": "rowwise",
}

FAMILIES: dict[str, Family] = {
    "gpt2": Family("h", "attn.c_proj", plan=_GPT2_PLAN, shares_with_vllm=True),
    "gpt_neox": Family(projection="attention.dense", shares_with_vllm=True),
    "falcon": Family("h", "self_attention.dense", plan=_FALCON_PLAN, shares_with_vllm=True),
    "llama": Family(shares_with_vllm=True),
    **dict.fromkeys(("qwen2", "qwen3", "mistral"), replace(_WINDOWED, shares_with_vllm=True)),
    **dict.fromkeys(("olmo", "olmo2", "qwen2_moe", "qwen3_vl_text"), Family()),
    **dict.fromkeys(("qwen3_moe", "qwen2_5_vl_text", "ministral3", "mixtral"), _WINDOWED),
    **dict.fromkeys(("phi3", "olmo3", "smollm3", "gemma4_text"), _WINDOWED),
    "gemma2": Family(options=(WINDOW, SOFT_CAP), norms_add_one=True),
    "gemma3_text": Family(options=(WINDOW,), norms_add_one=True),
}
"""By the `model_type` of the text half."""

IMAGE_TEXT = ("gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl")
"""Checkpoints that, given no image, just run their text half."""


def find_family(model: Any) -> Family | None:
    text = model.config.get_text_config()
    is_library_code = type(model).__module__.startswith("transformers.models.")
    if not is_library_code or model.config.model_type not in (text.model_type, *IMAGE_TEXT):
        return None
    return FAMILIES.get(text.model_type)


def text_decoder(model: Any) -> Any:
    return getattr(model.base_model, "language_model", model.base_model)


def decoder_layers(model: Any) -> Any:
    return getattr(text_decoder(model), _known(model).layers)


def attention_projection(model: Any, layer: int) -> Any:
    return decoder_layers(model)[layer].get_submodule(_known(model).projection)


def stable_positions(config: Any) -> int | None:
    """The length past which a model's rotations depend on the longest sequence in its batch."""
    text = config.get_text_config()
    given = getattr(text, "rope_parameters", None) or {}
    for rope in (given, *(value for value in given.values() if isinstance(value, dict))):
        if rope.get("rope_type") == "longrope":
            return int(rope.get("original_max_position_embeddings", 0))
        if rope.get("rope_type") == "dynamic":
            return int(text.max_position_embeddings)
    return None


def shares_with_vllm(model: Any) -> bool:
    """Whether vLLM runs the model as transformers does, on weights that can serve both."""
    family, config = find_family(model), model.config
    return (
        bool(family and family.shares_with_vllm)
        and config.get_text_config() is config
        and not hasattr(config, "quantization_config")
        and not getattr(config, "use_sliding_window", False)  # vLLM refuses it in most Qwens
        and stable_positions(config) is None
    )


def has_experts(model: Any) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def _known(model: Any) -> Family:
    return FAMILIES[model.config.get_text_config().model_type]
