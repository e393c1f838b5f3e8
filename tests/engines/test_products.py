"""oneDNN gives torch's own products, and only to the search's passes."""

import pytest
import torch
from torch.nn import functional

from sweeper.engines import products
from sweeper.engines.torch_engine import TorchEngine
from tests import models
from tests.engines.support import mixed_batch, use_onednn

ONEDNN, TORCH = "mkldnn::_linear_pointwise", {"aten::mm", "aten::addmm"}


@pytest.fixture(autouse=True)
def onednn(monkeypatch):
    use_onednn(monkeypatch)


def kernels(action):
    with torch.autograd.profiler.profile() as profile:
        action()
    return {event.name for event in profile.function_events} & {ONEDNN, *TORCH}


def test_strided_tensors_give_the_same_product_and_gradient():
    torch.manual_seed(0)
    x = torch.randn(1, 24, 5).transpose(1, 2).requires_grad_()
    weight, bias, upstream = torch.randn(48, 16).T[:, ::2], torch.randn(32)[::2], torch.randn(16)
    ours, expected = (way(x, weight, bias) for way in (products.linear, functional.linear))
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, upstream.expand_as(y)) for y in (ours, expected))
    )


@pytest.mark.parametrize("name", ["gpt2", "llama"])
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
