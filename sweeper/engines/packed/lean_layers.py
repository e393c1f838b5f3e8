"""Whole decoder layers in few calls, since a small batch keeps a card waiting for the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sweeper.engines.families import WINDOW
from sweeper.engines.hooks import find_altered, has_global_hooks, has_library_forward
from sweeper.engines.packed.attention import Attention
from sweeper.engines.packed.compilation import compile_on_gpu
from sweeper.engines.packed.layer_patches import apply_gate
from sweeper.engines.packed.onednn import linear
from sweeper.engines.patching import Patch


class RotatingAttention:
    """For one pass: rotates queries and keys, and attends."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention
        self._tables: tuple[Tensor, ...] = ()

    def __call__(self, heads: list[Tensor], rotations: Any, options: dict[str, Any]) -> Tensor:
        """From queries, keys and values [tokens, heads, head size] to [tokens, width]."""
        if not self._tables:  # every layer is given the same
            cos, sin = (table[0, :, None] for table in rotations)
            first, second = sin.chunk(2, -1)
            self._tables = cos, torch.cat([-first, second], -1)
        query, key = compile_on_gpu(_rotate)(heads[0], heads[1], *self._tables)
        return self._attention(query, key, heads[2], options).flatten(1)


class LeanLayer:
    """Computes a layer from its modules' weights, and so goes round the modules themselves."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._modules = layer, list(layer.modules())
        self._forward = _MAKERS[type(layer).__name__](layer)
        self._children = [module._modules for module in self._modules]
        self._known_children = [dict(children) for children in self._children]

    def is_usable(self) -> bool:
        """Whether its modules are still the same, and have nothing attached to them."""
        is_altered = has_global_hooks() or find_altered(self._modules)
        return not is_altered and self._children == self._known_children

    def make_patch(self, attend: RotatingAttention) -> Patch:
        return self._layer, "forward", partial(self._forward, attend)


def can_be_lean(layer: Any) -> bool:
    """Whether it is of a known kind, with no adapter, quantised weight or hook in it."""
    modules, sources = list(layer.modules()), (type(layer).__module__, "transformers.activations")
    kinds = set(map(type, modules))
    return (
        type(layer).__name__ in _MAKERS
        and all(kind in (nn.Linear, nn.LayerNorm) or kind.__module__ in sources for kind in kinds)
        and all(map(has_library_forward, kinds))
        and all(type(weight) is nn.Parameter for weight in layer.parameters())
        and not (has_global_hooks() or find_altered(modules))
        and getattr(getattr(layer, "config", None), "parallel_attn", True)  # not in every Falcon
    )


def _make_llama_forward(layer: Any) -> Callable[..., Tensor]:
    attention, mlp = layer.self_attn, layer.mlp
    norms = layer.input_layernorm, layer.post_attention_layernorm
    to_heads, from_heads = (attention.q_proj, attention.k_proj, attention.v_proj), attention.o_proj
    head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
    gate, up, activation, down = mlp.gate_proj, mlp.up_proj, mlp.act_fn, mlp.down_proj
    # Qwen's layers each have their own window, and Mistral's take the model's.
    settings = attention.config if type(layer).__name__ == "MistralDecoderLayer" else attention

    def forward(attend: RotatingAttention, hidden_states: Tensor, **inputs: Any) -> Tensor:
        x = hidden_states.squeeze(0)
        normed, shape = _rms_norm(norms[0], x), (x.shape[0], -1, attention.head_dim)
        heads = [_project(module, normed).view(shape) for module in to_heads]
        for index, norm in enumerate(head_norms):
            heads[index] = _rms_norm(norm, heads[index])
        options = {"scaling": attention.scaling, WINDOW: vars(settings).get(WINDOW)}
        x = x + _project(from_heads, attend(heads, inputs["position_embeddings"], options))
        del heads  # before the MLP, where memory is at its peak
        normed = _rms_norm(norms[1], x)
        inner = compile_on_gpu(apply_gate)(_project(gate, normed), _project(up, normed), activation)
        return (x + _project(down, inner)).unsqueeze(0)

    return forward


def _make_falcon_forward(layer: Any) -> Callable[..., tuple[Tensor, None]]:
    attention, mlp = layer.self_attention, layer.mlp
    norms = (layer.ln_attn, layer.ln_mlp) if hasattr(layer, "ln_mlp") else (layer.input_layernorm,)
    to_heads, from_heads = attention.query_key_value, attention.dense
    up, activation, down = mlp.dense_h_to_4h, mlp.act, mlp.dense_4h_to_h

    def forward(
        attend: RotatingAttention, hidden_states: Tensor, **inputs: Any
    ) -> tuple[Tensor, None]:
        x = hidden_states.squeeze(0)
        normed = [norm.forward(x) for norm in norms]
        # Each key head comes after its queries, and before its value.
        shape = (x.shape[0], attention.num_kv_heads, -1, attention.head_dim)
        groups = _project(to_heads, normed[0]).view(shape)
        heads = [part.flatten(1, 2) for part in groups.split([groups.shape[2] - 2, 1, 1], 2)]
        attended = attend(heads, inputs["position_embeddings"], {"scaling": attention.scaling})
        del groups, heads
        inner = activation(_project(up, normed[-1]))
        return (_project(down, inner) + _project(from_heads, attended) + x).unsqueeze(0), None

    return forward


_MAKERS: dict[str, Callable[[Any], Callable[..., Any]]] = {
    "FalconDecoderLayer": _make_falcon_forward,
    **{
        f"{name}DecoderLayer": _make_llama_forward
        for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
    },
}


def _project(module: Any, x: Tensor) -> Tensor:
    weights = module._parameters  # as attributes, they are found only after a failed search
    return linear(x, weights["weight"], weights["bias"])


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    weight = norm._parameters["weight"]
    return functional.rms_norm(x, weight.shape, weight, norm.variance_epsilon)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, signed_sin: Tensor) -> tuple[Tensor, Tensor]:
    half = query.shape[-1] // 2
    query, key = (x * cos + x.roll(half, -1) * signed_sin for x in (query, key))
    return query, key
