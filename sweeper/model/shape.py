"""The sizes of a model that its memory and speed follow from. They need no weights."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from sweeper.engines.families import shares_with_vllm, text_decoder
from sweeper.engines.tensor_parallel.sharding import count_sharded_parameters, plan_shards


@dataclass(frozen=True, kw_only=True)
class Shape:
    parameters: int
    layer_parameters: int
    """Those that a position passes through: no embeddings, image tower or idle experts."""
    sharded_parameters: int
    """Those that tensor parallelism shares out; 0 for a model that has no plan for it."""
    shares_with_vllm: bool = False
    """Whether torch can work on vLLM's own weights."""
    embedding_rows: int
    max_positions: int | None
    layers: int
    heads: int
    key_heads: int
    head_size: int
    saved_per_token: int
    """About how many numbers one layer keeps of a token for the backward pass."""

    def divides(self, group: int) -> bool:
        """Whether torch can run it tensor-parallel on so many ranks."""
        return bool(self.sharded_parameters) and not (self.heads % group or self.key_heads % group)


def measure_shape(model: Any) -> Shape:
    text, decoder = model.config.get_text_config(), text_decoder(model)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    heads = math.gcd(*_by_layer(text, "num_attention_heads") or [1])
    key_heads = math.gcd(*_by_layer(text, "num_key_value_heads", "num_kv_heads") or [heads])
    if getattr(text, "multi_query", False) and not getattr(text, "new_decoder_architecture", False):
        key_heads = 1
    head_size = max(_by_layer(text, "head_dim") or [text.hidden_size // heads])
    active = _active_parameters(decoder, text)
    # The MLP is what attention's four matrices leave. It saves three numbers for the three weights
    # of a gated unit, and one for the two of a plain one.
    attention = 2 * (heads + key_heads) * head_size
    mlp = max(0.0, active / text.num_hidden_layers / text.hidden_size - attention)
    is_gated = any("gate" in name for name, _ in decoder.named_parameters())
    return Shape(
        parameters=sum(weight.numel() for weight in model.parameters()),
        layer_parameters=active,
        sharded_parameters=count_sharded_parameters(plan_shards(model) or {}),
        shares_with_vllm=shares_with_vllm(model),
        embedding_rows=min(len(embedding), len(head)),
        max_positions=getattr(text, "max_position_embeddings", None),
        layers=text.num_hidden_layers,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        saved_per_token=round(mlp * (1 if is_gated else 0.5) + attention + 3 * text.hidden_size),
    )


def _by_layer(config: Any, *names: str) -> list[int]:
    """Some models, such as Gemma 4, have no one value for all their layers."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    by_name: Any = ([getattr(layer, name, None) for layer in layers] for name in names)
    return next((values for values in by_name if all(isinstance(v, int) for v in values)), [])


def _active_parameters(decoder: Any, config: Any) -> int:
    used = max(_by_layer(config, "num_experts_per_tok", "top_k_experts") or [0])
    tables = {id(module.weight) for module in decoder.modules() if isinstance(module, nn.Embedding)}
    return sum(
        weight.numel() * used // len(weight)
        if used and ".experts." in name and weight.ndim == 3
        else weight.numel()
        for name, weight in decoder.named_parameters()
        if id(weight) not in tables
    )
