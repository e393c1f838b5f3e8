"""Gives a transformers model views of vLLM's weights, so that a replica holds them only once."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sweeper.engines.tensor_parallel.comm import ProcessGroup
from sweeper.engines.tensor_parallel.sharding import connect_shards, measure_shards, plan_shards

VOCABULARY_PADDING = 64
"""vLLM pads the vocabulary to a multiple of this before it shares it out."""

# vLLM stacks these layers by rows, in this order.
_STACKS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def share_weights(model: Any, vllm_model: nn.Module, group: ProcessGroup) -> bool:
    """Fill a model that has no weights yet, and say whether vLLM had them all in a usable form.

    Its builds for some processors repack their matrices, and keep no plain ones.
    """
    plan = plan_shards(model) if group.size > 1 else {}
    assert plan is not None
    tensors, shapes = _list_tensors(vllm_model), measure_shards(plan, group)
    head = model.get_output_embeddings()
    for path, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            tensor = tensors.get(f"{'lm_head' if module is head else _drop_root(path)}.{name}")
            shape = shapes.get((module, name), weight.shape)
            if tensor is not None and isinstance(module, Conv1D):
                tensor = tensor.t()
            elif tensor is not None and module in (head, model.get_input_embeddings()):
                tensor = tensor[: shape[0]]  # without the padding of its vocabulary
            if tensor is None or (tensor.shape, tensor.dtype) != (shape, weight.dtype):
                return False
            setattr(module, name, nn.Parameter(tensor, requires_grad=False))
    model.to(head.weight.device)  # its buffers
    if group.size > 1:
        connect_shards(model, plan, group)
    for module in model.modules():
        if type(module).__name__ == "FalconAttention":
            _interleave_heads(module)
    return True


def _list_tensors(vllm_model: nn.Module) -> dict[str, Tensor]:
    """vLLM's weights by transformers' names, with each part of a stack as a view of its rows."""
    tensors = {}
    for path, module in vllm_model.named_modules(remove_duplicate=False):
        parent, dot, layer = _drop_root(path).rpartition(".")
        for name, weight in module.named_parameters(recurse=False):
            tensors[f"{parent}{dot}{layer}.{name}"] = weight.detach()
            if layer in _STACKS and len(weight) == sum(sizes := module.output_partition_sizes):
                for part, rows in zip(_STACKS[layer], weight.detach().split(sizes), strict=False):
                    tensors[f"{parent}.{part}.{name}"] = rows
    return tensors


def _drop_root(path: str) -> str:
    """The two libraries do not always give the decoder the same name."""
    return path.partition(".")[2] or path


def _interleave_heads(attention: Any) -> None:
    """vLLM has Falcon's queries, then keys, then values. transformers has them key head by key head."""
    layer = attention.query_key_value
    key_heads, size = attention.num_kv_heads, attention.head_dim
    if key_heads > 1:
        columns = torch.arange(len(layer.weight), device=layer.weight.device)
        parts = columns.split([attention.num_heads * size, key_heads * size, key_heads * size])
        order = torch.cat([part.view(key_heads, -1) for part in parts], dim=1).flatten()
        layer.register_forward_hook(partial(_reorder, order))


def _reorder(order: Tensor, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    return output.index_select(-1, order)
