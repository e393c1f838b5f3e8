"""The configurations of real models, for building them with random weights and no download."""

from typing import Any

from transformers import AutoConfig


def _gated(width: int, layers: int, heads: int, keys: int, mlp: int, tokens: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys,
        "intermediate_size": mlp,
        "vocab_size": tokens,
    }


_FALCON_40B = {
    "hidden_size": 8192,
    "num_hidden_layers": 60,
    "num_attention_heads": 128,
    "num_kv_heads": 8,
    "new_decoder_architecture": True,
}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama-7B": ("llama", _gated(4096, 32, 32, 32, 11008, 32000)),
    "Falcon-7B": ("falcon", {}),  # the library's default
    "Qwen-7B": ("qwen2", _gated(3584, 28, 28, 4, 18944, 152064)),
    "Falcon-40B": ("falcon", _FALCON_40B),
}


def configuration(name: str, tiny: bool = False) -> Any:
    kind, sizes = SHAPES[name]
    if tiny:
        sizes = {**sizes, **_gated(64, 2, 4, 2, 128, 500)}
    return AutoConfig.for_model(kind, **sizes)
