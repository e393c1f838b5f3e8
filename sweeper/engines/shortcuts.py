"""Cheaper ways to the same numbers, put into a model for the length of one pass."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Replacement = tuple[Any, str, Any]
"""An object, the name of one of its attributes, and the value to give it."""

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_BLOCK = 1 << 15  # numbers at a time, so that all the steps on them run from the cache


@contextmanager
def replaced(replacements: Sequence[Replacement]) -> Iterator[None]:
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in replacements]
    try:
        for owner, name, value in replacements:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in originals:
            setattr(owner, name, value)


def decoder_layers(model: Any) -> Any:
    body = model.base_model
    return body.h if hasattr(body, "h") else body.layers


def attention_projection(layer: Any) -> Any:
    """The module of a decoder layer that takes the heads' outputs."""
    names = ("attn.c_proj", "self_attn.o_proj", "attention.dense", "self_attention.dense")
    return next(module for name, module in layer.named_modules() if name in names)


def faster_layers(model: Any) -> list[Replacement]:
    """Fused forms of the layers that transformers spells out in many small steps."""
    faster = {"NewGELUActivation": _tanh_gelu, "LlamaRMSNorm": _rms_norm}
    return [
        (module, "forward", partial(faster[type(module).__name__], module))
        for module in model.modules()
        if type(module).__name__ in faster and not hasattr(module, "_hf_hook")
    ]


def _tanh_gelu(_: nn.Module, x: Tensor) -> Tensor:
    if x.requires_grad or x.is_cuda or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    # (1 + tanh z) / 2 is sigmoid 2z, and on a CPU torch's sigmoid is much the faster.
    slope = x.new_tensor(_GELU_SLOPE)
    for block in x.view(-1).split(_GELU_BLOCK * torch.get_num_threads() * 2):
        gate = torch.addcmul(slope, block, block, value=0.044715 * _GELU_SLOPE)
        block.mul_(gate.mul_(block).sigmoid_())
    return x


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


@contextmanager
def last_layer_only_at(model: Any, rows: Tensor) -> Iterator[None]:
    """After the last attention nothing mixes positions, so only `rows` need the rest."""
    last = decoder_layers(model)[-1]
    length = 0

    def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        nonlocal length
        length = args[0].shape[1]
        return (args[0][:, rows.to(args[0].device)],)

    def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        full = output.new_zeros(1, length, output.shape[-1])
        full[:, rows.to(output.device)] = output
        return full

    with ExitStack() as stack:
        for module in (attention_projection(last), last.mlp):
            stack.enter_context(module.register_forward_pre_hook(narrow))
            stack.enter_context(module.register_forward_hook(widen))
        yield
