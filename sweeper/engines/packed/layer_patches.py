"""Cheaper ways to the same numbers, put into a model for the length of one pass."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from sweeper.engines.families import Family, attention_projection, decoder_layers, text_decoder
from sweeper.engines.packed.compilation import compile_on_gpu
from sweeper.engines.packed.onednn import linear, suits_onednn
from sweeper.engines.patching import Patch

_Forward = Callable[[Any, Tensor], Tensor]

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_BLOCK = 1 << 15  # numbers at a time, so that all the steps on them run from the cache


def store_by_output(model: Any) -> None:
    """GPT-2 keeps its weights input by input, and a CPU multiplies small batches by those slowly."""
    for module in model.modules():
        if isinstance(module, Conv1D):
            module.weight.data = module.weight.data.T.contiguous().T


def make_product_patches(model: Any) -> list[Patch]:
    """Faster matrix products alone, which suit a model of any family."""
    return _patch_forwards(model.modules(), _find_faster_product)


def make_layer_patches(model: Any, family: Family) -> list[Patch]:
    """Fused forms of the steps that transformers spells out one by one."""
    decoder = text_decoder(model)
    modules = (*decoder.modules(), model.get_output_embeddings())
    patches = _patch_forwards(modules, partial(_find_faster_forward, family=family))
    source = sys.modules[type(decoder).__module__]
    if rotate := getattr(source, "apply_rotary_pos_emb", None):
        patches.append((source, "apply_rotary_pos_emb", compile_on_gpu(rotate)))
    return patches


def _patch_forwards(modules: Iterable[Any], find: Callable[[Any], _Forward | None]) -> list[Patch]:
    patches: list[Patch] = []
    for module in modules:
        # Where the model is split by layers, accelerate wraps `forward` to move its input.
        name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
        # A user who steers a model may have given one layer a `forward` of their own.
        is_unchanged = getattr(getattr(module, name), "__func__", None) is type(module).forward
        if is_unchanged and (forward := find(module)):
            patches.append((module, name, partial(forward, module)))
    return patches


def _find_faster_product(module: Any) -> _Forward | None:
    is_linear = type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
    return _linear if is_linear and suits_onednn(module.weight) else None


def _find_faster_forward(module: Any, family: Family) -> _Forward | None:
    if product := _find_faster_product(module):
        return product
    name = type(module).__name__
    if name == "NewGELUActivation":
        return _tanh_gelu
    if name.endswith("RMSNorm"):
        return _offset_rms_norm if family.norms_add_one else _rms_norm
    if name.endswith("MLP") and hasattr(module, "act_fn") and hasattr(module, "gate_proj"):
        return _gated_mlp
    return _packed_gated_mlp if name == "Phi3MLP" else None


def _linear(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def _tanh_gelu(_: nn.Module, x: Tensor) -> Tensor:
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    # (1 + tanh z) / 2 is sigmoid 2z, and on a CPU torch's sigmoid is much the faster.
    slope = x.new_tensor(_GELU_SLOPE)
    for block in x.view(-1).split(_GELU_BLOCK * torch.get_num_threads() * 2):
        gate = torch.addcmul(slope, block, block, value=0.044715 * _GELU_SLOPE)
        block.mul_(gate.mul_(block).sigmoid_())
    return x


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], getattr(norm, "weight", None), _epsilon(norm))


def _offset_rms_norm(norm: Any, x: Tensor) -> Tensor:
    return compile_on_gpu(_norm_in_float32)(x, norm.weight, _epsilon(norm))


def _norm_in_float32(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), epsilon).to(x.dtype)


def _epsilon(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def _gated_mlp(mlp: Any, x: Tensor) -> Any:
    return mlp.down_proj(compile_on_gpu(apply_gate)(mlp.gate_proj(x), mlp.up_proj(x), mlp.act_fn))


def _packed_gated_mlp(mlp: Any, x: Tensor) -> Any:
    gate, up = mlp.gate_up_proj(x).chunk(2, dim=-1)
    return mlp.down_proj(compile_on_gpu(apply_gate)(gate, up, mlp.activation_fn))


def apply_gate(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    return activation(gate) * up


@contextmanager
def narrow_last_layer(model: Any, rows: Tensor) -> Iterator[None]:
    """After the last attention nothing mixes positions, so only `rows` need the rest."""
    length = 0

    def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        nonlocal length
        length = args[0].shape[1]
        return (args[0].index_select(1, rows.to(args[0].device)),)

    def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        full = output.new_zeros(1, length, output.shape[-1])
        return full.index_copy_(1, rows.to(output.device), output)

    with ExitStack() as stack:
        for module in (attention_projection(model, -1), decoder_layers(model)[-1].mlp):
            stack.enter_context(module.register_forward_pre_hook(narrow))
            stack.enter_context(module.register_forward_hook(widen))
        yield
