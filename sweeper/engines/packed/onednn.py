"""Matrix products by frozen weights, through oneDNN on the processors where that is faster."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

USES_ONEDNN = bool(
    torch.cpu.get_capabilities().get("sse4a")  # the mark of AMD's processors
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
)
"""torch gives float32 products to MKL, which keeps its best kernels for Intel's processors.

Timing the two would let a busy machine choose, and with that change how a run rounds.
"""

LEAST_WEIGHTS = 1 << 16  # below this, building a kernel for each batch costs more than it saves

if USES_ONEDNN:
    # Each size of batch has its own kernels, and the default 1,024 of them take a gigabyte.
    # Both of their caches read the limit at the first use.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def suits_onednn(weight: Tensor) -> bool:
    return bool(
        USES_ONEDNN
        and type(weight) in (Tensor, nn.Parameter)  # not a quantised one
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= LEAST_WEIGHTS
        and torch.backends.mkldnn.enabled
        and (weight.is_contiguous() or weight.T.is_contiguous())  # a slice is far slower
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's `linear`, but only `x` is sure to get a gradient."""
    if not suits_onednn(weight):
        return functional.linear(x, weight, bias)
    try:
        product: Tensor = _OneDnnLinear.apply(x, weight, bias)
    except RuntimeError:  # oneDNN's errors do not say when memory ran out, and torch's do
        return functional.linear(x, weight, bias)
    return product


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        context.weight = weight
        bias = None if bias is None else bias.contiguous()  # its strides would be ignored
        # Detached, since a model may add to it in place, which autograd forbids for a view.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "").detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, context.weight.T), None, None
