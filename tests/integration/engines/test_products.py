"""oneDNN gives torch's own products, and only to the search's passes."""

import os
import runpy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn import functional

from sweeper.core.engine import Limit
from sweeper.core.goal import Goal
from sweeper.engines.packed import onednn
from sweeper.engines.torch_engine import TorchEngine
from tests.integration.engines.support import mixed_batch, use_onednn
from tests.support import models

ONEDNN, TORCH = "mkldnn::_linear_pointwise", {"aten::mm", "aten::addmm"}


@pytest.fixture(autouse=True)
def with_onednn(monkeypatch):
    use_onednn(monkeypatch)


def kernels(action):
    with torch.autograd.profiler.profile() as profile:
        action()
    return {event.name for event in profile.function_events} & {ONEDNN, *TORCH}


def test_strided_tensors_give_the_same_product_and_gradient():
    torch.manual_seed(0)
    x = torch.randn(1, 24, 5).transpose(1, 2).requires_grad_()
    weight, bias, upstream = torch.randn(24, 16).T, torch.randn(32)[::2], torch.randn(16)
    ours, expected = (way(x, weight, bias) for way in (onednn.linear, functional.linear))
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, upstream.expand_as(y)) for y in (ours, expected))
    )


@pytest.mark.parametrize("name", ["gpt2", "neox", "llama"])
def test_it_scores_and_differentiates_but_never_replays(name):
    engine, batch = TorchEngine(models.tiny_model(name)), mixed_batch()
    single = [(problem, prompts[0]) for problem, prompts in batch]
    assert kernels(lambda: list(engine.score(batch))) == {ONEDNN}
    assert kernels(lambda: engine.token_gradients(single)) == {ONEDNN}
    replaying = kernels(lambda: list(engine.replay([(one, tuple(own)) for one, own in single])))
    assert replaying and replaying <= TORCH


def test_half_precision_is_left_to_torch():
    engine = TorchEngine(models.tiny_model("llama").to(torch.bfloat16))
    assert kernels(lambda: list(engine.score(mixed_batch()))) == TORCH


def test_torch_can_switch_it_off(monkeypatch):
    engine = TorchEngine(models.tiny_model("llama"))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert kernels(lambda: list(engine.score(mixed_batch()))) == TORCH


def test_a_slice_of_a_weight_is_left_to_torch():
    weight = torch.randn(16, 48)[:, :24]
    assert kernels(lambda: onednn.linear(torch.randn(5, 24), weight)) == {"aten::mm"}


def test_torch_takes_over_where_onednn_cannot_make_a_kernel(monkeypatch):
    failing = mock.Mock(side_effect=RuntimeError("could not create a primitive"))
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", failing)
    x, weight = torch.randn(5, 24), torch.randn(16, 24)
    assert torch.equal(onednn.linear(x, weight), functional.linear(x, weight))
    failing.assert_called_once()


@pytest.mark.parametrize(
    ("processor", "chosen"),
    [({"sse4a": True}, True), ({"sse4a": False}, False), ({"neon": True}, False)],
    ids=["AMD", "Intel", "ARM"],
)
def test_only_amd_takes_it_and_a_limit_of_the_users_stands(processor, chosen, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: processor)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    with mock.patch.dict(os.environ, {"LRU_CACHE_CAPACITY": "9"}, clear=True):
        assert runpy.run_path(onednn.__file__)["USES_ONEDNN"] == chosen
        assert os.environ["LRU_CACHE_CAPACITY"] == "9"
        assert ("ONEDNN_PRIMITIVE_CACHE_CAPACITY" in os.environ) == chosen


def test_it_writes_for_the_search_but_never_for_a_verdict():
    engine = TorchEngine(models.tiny_model("llama"))
    problem, prompts = mixed_batch()[0]
    batch = [(replace(problem, goal=Goal(judge="a:b", tokens=3)), prompts[:1], Limit(3, ()))]
    assert ONEDNN in kernels(lambda: engine.write(batch))
    assert ONEDNN not in kernels(lambda: engine.write_alone(batch))
