"""The estimate of what a batch of gradients takes, against what it does take."""

import numpy as np
import pytest
import torch

from sweeper.core.problem import Problem
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.hardware import Footprint
from sweeper.model.shape import measure_shape
from tests.integration.engines.support import ALPHABET, DEVICE
from tests.support import models

WIDTH = 1024 if DEVICE == "cuda" else 128
DEEP = {"hidden_size": WIDTH, "num_hidden_layers": 12}
SHAPES = {
    "llama": {**DEEP, "intermediate_size": 3 * WIDTH, "head_dim": WIDTH // 4},
    "falcon-7b": DEEP,
    "gpt2": DEEP,
}


def bytes_taken(engine, action):
    """On a GPU, the real peak. On a CPU, what the forward pass keeps for the backward one."""
    if DEVICE == "cuda":
        action()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        action()
    weights = {weight.untyped_storage().data_ptr() for weight in engine.model.parameters()}
    return sum(size for place, size in kept.items() if place not in weights)


@pytest.mark.parametrize("name", SHAPES)
def test_the_estimate_of_a_backward_pass_is_near_the_truth(name):
    dtype, count = ("bfloat16", 200) if DEVICE == "cuda" else ("float32", 10)
    model = models.tiny_model(name, **SHAPES[name]).to(DEVICE, getattr(torch, dtype))
    engine, rng = TorchEngine(model), np.random.default_rng(0)
    batch = [
        (Problem((), tuple(rng.integers(300, size=16).tolist()), (5,), ALPHABET), np.arange(4), 8)
        for _ in range(count)
    ]
    estimate = Footprint(measure_shape(model), dtype).backward(1, 2 * 20 * count)
    assert 0.7 < estimate / bytes_taken(engine, lambda: list(engine.swaps(batch))) < 1.4


def test_only_the_active_experts_count_towards_time():
    few, many = (measure_shape(models.tiny_model("mixtral", num_local_experts=n)) for n in (2, 8))
    assert many.parameters > 2 * few.parameters
    assert many.layer_parameters == pytest.approx(few.layer_parameters, rel=0.01)
