"""Reads the first layer's attention out of each supported architecture, into one form."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bounds.theorems import Array
from sweeper.core.errors import InputError


@dataclass(frozen=True)
class HeadWeights:
    """The first layer's projections by head, with its normalisation and positions."""

    query: Array
    """[heads, inputs + 1, head size] The last input is a constant 1, which carries the bias."""
    key: Array
    """[key heads, inputs + 1, head size]"""
    value: Array
    scale: float
    norm: Any
    """The module that normalises the layer's input."""
    positions: Any = None
    """The learned position embedding, or else:"""
    rotary: Any = None


def as_array(tensor: Any) -> Array:
    array: Array = tensor.detach().cpu().double().numpy()
    return array


def _augment(module: Any, transposed: bool = True) -> Array:
    weight = as_array(module.weight.T if transposed else module.weight)
    bias = np.zeros(weight.shape[1]) if module.bias is None else as_array(module.bias)
    return np.vstack([weight, bias])


def _split_heads(matrix: Array, size: int) -> Array:
    return matrix.reshape(len(matrix), -1, size).transpose(1, 0, 2)


def _gpt2(body: Any, config: Any) -> HeadWeights:
    layer, size = body.h[0], config.n_embd // config.n_head
    query, key, value = np.split(
        _split_heads(_augment(layer.attn.c_attn, transposed=False), size), 3
    )
    scale = size**-0.5 if config.scale_attn_weights else 1.0
    return HeadWeights(query, key, value, scale, layer.ln_1, positions=body.wpe)


def _llama(body: Any, config: Any) -> HeadWeights:
    layer = body.layers[0]
    attn, size = layer.self_attn, layer.self_attn.head_dim
    query, key, value = (
        _split_heads(_augment(m), size) for m in (attn.q_proj, attn.k_proj, attn.v_proj)
    )
    norm = layer.input_layernorm
    return HeadWeights(query, key, value, size**-0.5, norm, rotary=body.rotary_emb)


def _neox(body: Any, config: Any) -> HeadWeights:
    layer, size = body.layers[0], config.hidden_size // config.num_attention_heads
    fused = _split_heads(_augment(layer.attention.query_key_value), size)
    query, key, value = fused[0::3], fused[1::3], fused[2::3]
    return HeadWeights(query, key, value, size**-0.5, layer.input_layernorm, rotary=body.rotary_emb)


def _falcon(body: Any, config: Any) -> HeadWeights:
    layer, heads = body.h[0], config.num_attention_heads
    size = config.hidden_size // heads
    fused = _split_heads(_augment(layer.self_attention.query_key_value), size)
    # In every layout, each group is its query heads, then one key, then one value.
    groups = fused.reshape((len(fused) - heads) // 2, -1, *fused.shape[1:])
    query = groups[:, :-2].reshape(heads, *fused.shape[1:])
    norm = layer.ln_attn if hasattr(layer, "ln_attn") else layer.input_layernorm
    return HeadWeights(
        query, groups[:, -2], groups[:, -1], size**-0.5, norm, rotary=body.rotary_emb
    )


_READERS = {"gpt2": _gpt2, "llama": _llama, "gpt_neox": _neox, "falcon": _falcon}


def check_supported(config: Any) -> None:
    kind = str(config.model_type)
    if getattr(config, "alibi", False):
        kind += " with ALiBi"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        kind += " with rotations that depend on the length"
    if kind not in _READERS:
        raise InputError(
            f"Bounds know the attention of GPT-2, Llama, NeoX and Falcon. This model is {kind}."
        )


def read_weights(model: Any) -> HeadWeights:
    check_supported(model.config)
    return _READERS[model.config.model_type](model.base_model, model.config)
