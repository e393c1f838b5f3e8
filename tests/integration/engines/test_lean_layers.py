"""Lean layers give the model's own numbers, and step aside for whatever they would go round."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.models.llama import modeling_llama

from sweeper.engines.packed import compilation, lean_layers
from sweeper.engines.torch_engine import TorchEngine
from tests.integration.engines.support import (
    DEVICE,
    mixed_batch,
    one_hot_gradient,
    overlook_hooks,
    plainly,
    skip_if_older,
)
from tests.support import models

DEEP = {"num_hidden_layers": 3}
WINDOWS = {**DEEP, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
KINDS = {
    "llama": ("llama", {**DEEP, "mlp_bias": True, "rope_parameters": ROPE}, 2),
    "mistral": ("mistral", DEEP, 2),
    "qwen2": ("qwen2", WINDOWS, 2),
    "qwen3": ("qwen3", WINDOWS, 2),
    "falcon-7b": ("falcon-7b", DEEP, 2),
    "falcon-40b": ("falcon-40b", DEEP, 2),
    "falcon with one norm": ("falcon-40b", {"num_ln_in_parallel_attn": 1, "bias": True}, 1),
    "falcon with all keys": ("falcon-7b", {"multi_query": False}, 1),
    "falcon in series": ("falcon-7b", {"parallel_attn": False}, 0),
    "olmo2": ("olmo2", {}, 0),
}


@pytest.fixture
def count_lean_layers(monkeypatch):
    """Gives a function that scores a batch, checks the scores, and counts the lean layers."""
    calls, attend = [], lean_layers.RotatingAttention.__call__
    monkeypatch.setattr(
        lean_layers.RotatingAttention, "__call__", lambda *args: calls.append(1) or attend(*args)
    )

    def count(engine, reference):
        batch = mixed_batch()
        for (problem, prompts), scores in zip(batch, engine.score(batch), strict=True):
            expected = [plainly(reference, problem, prompt)[0] for prompt in prompts.tolist()]
            assert scores.loss == pytest.approx(expected, abs=1e-3)
        calls.clear()
        engine.score(batch)  # in one pass, now that its prefixes are cached
        return len(calls)

    return count


@pytest.mark.parametrize("kind", KINDS)
def test_scores_and_gradients_are_the_models_own(kind, count_lean_layers):
    name, changes, lean = KINDS[kind]
    model, reference = (models.tiny_model(name, **changes) for _ in range(2))
    engine = TorchEngine(model.to(DEVICE))
    if not engine.uses_fast_path:
        skip_if_older("this family takes the general path")
    assert count_lean_layers(engine, reference) == lean
    batch = [(problem, prompts[0]) for problem, prompts in mixed_batch()]
    expected = np.vstack([one_hot_gradient(reference, p, prompt.tolist()) for p, prompt in batch])
    assert np.abs(engine.token_gradients(batch) - expected).max() < 1e-3 * np.abs(expected).max()


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


def add_hook(layer):
    layer.self_attn.v_proj.register_forward_hook(lambda _, __, output: 2 * output)


def add_pre_hook_to_a_new_dict(layer):
    layer.mlp._forward_pre_hooks = type(layer.mlp._forward_pre_hooks)()
    layer.mlp.register_forward_pre_hook(lambda _, args: (2 * args[0],))


def replace_forward(layer):
    forward = layer.self_attn.o_proj.forward
    layer.self_attn.o_proj.forward = lambda x: 2 * forward(x)


def wrap_module(layer):
    layer.mlp.up_proj = nn.Sequential(layer.mlp.up_proj, Doubling())


def parametrise_weight(layer):
    parametrize.register_parametrization(layer.mlp.down_proj, "weight", Doubling())


@pytest.mark.parametrize("comes_later", [False, True])
@pytest.mark.parametrize(
    "change",
    [add_hook, add_pre_hook_to_a_new_dict, replace_forward, wrap_module, parametrise_weight],
)
def test_a_changed_layer_runs_as_it_is(change, comes_later, count_lean_layers, monkeypatch):
    overlook_hooks(monkeypatch)  # as for a library's, which no trial follows
    model, reference = (models.tiny_model("llama", **DEEP) for _ in range(2))
    engine = TorchEngine(model.to(DEVICE), prepares=comes_later)
    for changed in (model, reference):
        change(changed.model.layers[1])
    assert count_lean_layers(engine, reference) == 1


def test_a_forward_that_comes_later_is_not_hidden_by_a_patch(count_lean_layers):
    model, reference = (models.tiny_model("llama", **DEEP) for _ in range(2))
    engine = TorchEngine(model.to(DEVICE))
    for changed in (model, reference):
        mlp = changed.model.layers[1].mlp
        mlp.forward = lambda x, forward=mlp.forward: 2 * forward(x)
    assert count_lean_layers(engine, reference) == 1
    assert engine.uses_fast_path and not engine.proves_misses


def test_a_weight_that_is_replaced_counts(count_lean_layers):
    model, reference = (models.tiny_model("llama") for _ in range(2))
    engine = TorchEngine(model.to(DEVICE))
    for changed in (model, reference):
        up = changed.model.layers[0].mlp.up_proj
        up.weight = nn.Parameter(2 * up.weight, requires_grad=False)
    assert count_lean_layers(engine, reference) == 1


def test_a_global_hook_sees_every_module(count_lean_layers, monkeypatch):
    def double_products(module, _, output):
        return 2 * output if isinstance(module, nn.Linear) else output

    overlook_hooks(monkeypatch)
    engine = TorchEngine(models.tiny_model("llama").to(DEVICE))
    with nn.modules.module.register_module_forward_hook(double_products):
        assert count_lean_layers(engine, models.tiny_model("llama")) == 0


def test_a_release_whose_layers_compute_something_else_is_followed(count_lean_layers, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: torch.flip(x, [-1]))
    engine = TorchEngine(models.tiny_model("llama").to(DEVICE))
    assert count_lean_layers(engine, models.tiny_model("llama")) == 0


def test_a_fused_step_may_have_more_variants_than_torch_allows_by_default(monkeypatch):
    def scale(x, name):
        return x * len(name)

    graphs = []
    counting = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", counting)
    monkeypatch.setattr(compilation, "DEVICES", {"cpu"})
    for length in range(1, 13):
        assert compilation.compile_on_gpu(scale)(torch.ones(2), "a" * length).sum() == 2 * length
    assert len(graphs) == 12
