"""Timing that the engine benchmarks share. It needs only torch, transformers and NumPy."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from sweeper.engines.hooks import watch
from sweeper.engines.products import linear


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def race(actions: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Median seconds. The runners take turns, so that a drift in the machine's speed hits all."""
    times = [[seconds(action) for action in actions.values()] for _ in range(rounds + 1)]
    return dict(zip(actions, np.median(times[1:], axis=0).tolist(), strict=True))


def matrix_rate(device: str, dtype: torch.dtype) -> float:
    """The best operations a second that a large matrix product reaches, in torch, oneDNN or NumPy."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    products: list[Callable[[], object]] = [lambda: matrix @ matrix]
    if device == "cpu" and dtype == torch.float32:
        products.append(lambda: matrix.numpy() @ matrix.numpy())
        products.append(lambda: linear(matrix, matrix))
    return 2 * size**3 / min(seconds(product) for product in products for _ in range(8))


class ProductCounter:
    """The operations of a model's linear layers: those really done, not the tokens charged."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.operations = 0
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                watch(module, self._count)

    def _count(self, layer: Any, _: Any, output: torch.Tensor) -> None:
        passes = 2 if output.requires_grad else 1  # frozen weights need no gradient of their own
        self.operations += 2 * passes * output.numel() * layer.in_features
