"""Timing that the engine benchmarks share. It needs only torch, transformers and NumPy."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from sweeper.engines.families import attention_projection, decoder_layers
from sweeper.engines.packed.onednn import linear
from sweeper.engines.packed.packing import pack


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


def count_operations(model: Any, method: str, batch: Sequence[Any]) -> int:
    """What the model's linear layers must do for one call of the engine, on the packed path.

    Padding is not counted, nor are the tokens that a pair is charged for but the pass can skip.
    """
    layers, head = decoder_layers(model), _count_weights(model.get_output_embeddings())
    each_token = _count_weights(layers)
    if method == "replay":
        tokens = sum(problem.cost(len(prompt)) for problem, prompt in batch)
        return 2 * (tokens * each_token + sum(len(p.tree.nodes) for p, _ in batch) * head)
    packing = pack([(problem, np.atleast_2d(prompts)) for problem, prompts, *_ in batch])
    at_targets = _count_weights(attention_projection(model, -1)) + _count_weights(layers[-1].mlp)
    products = len(packing.ids) * (each_token - at_targets)
    products += len(packing.target_rows) * (at_targets + head)
    return 2 * products * (1 if method == "score" else 2)  # frozen weights need no gradient


def _count_weights(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.ndim == 2)
