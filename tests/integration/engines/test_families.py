"""The packed path takes only what it can do, and does that on the fast kernels."""

import pytest
import torch
from torch.nn import functional

from sweeper.engines import families
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.pretrained import inspect_model, load_model
from sweeper.model.source import ModelSource
from tests.integration.engines.support import DEVICE, mixed_batch, plainly, use_onednn
from tests.support import models


def assert_scores_plainly(engine, model):
    batch = mixed_batch()
    for (problem, prompts), scores in zip(batch, engine.score(batch), strict=True):
        expected = [plainly(model, problem, prompt)[0] for prompt in prompts.tolist()]
        assert scores.loss == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [("mistral", ()), ("gemma2", (families.WINDOW,)), ("gpt_oss", (families.WINDOW,))],
    ids=["window", "soft cap", "sinks"],
)
def test_an_option_that_the_table_lacks_is_not_dropped(name, options, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, name, families.Family(options=options))
    engine = TorchEngine(models.tiny_model(name).to(DEVICE))
    assert not engine.uses_fast_path
    assert_scores_plainly(engine, models.tiny_model(name))


def test_a_window_that_only_the_mask_knows_of_is_not_dropped():
    layers = ["sliding_attention", "full_attention"]
    window = {"use_sliding_window": True, "sliding_window": 4, "layer_types": layers}
    engine = TorchEngine(models.tiny_model("qwen2_moe", **window).to(DEVICE))
    assert_scores_plainly(engine, models.tiny_model("qwen2_moe", **window))


@pytest.mark.parametrize("name", ["gemma4_text", *families.IMAGE_TEXT])
def test_a_saved_checkpoint_loads_onto_the_packed_path(name, tmp_path):
    facts = inspect_model(ModelSource(models.save_tiny(tmp_path, name)))
    assert (facts.shape.embedding_rows, facts.shape.max_positions) == (models.TOKENS, 64)
    engine = TorchEngine(load_model(facts.source, "float32").to(DEVICE))
    assert engine.uses_fast_path
    assert_scores_plainly(engine, models.tiny_model(name))


@pytest.mark.parametrize("layer", ["lm_head", "model.layers.0.mlp", "model.norm"])
def test_a_forward_that_the_user_gave_a_layer_is_kept(layer, monkeypatch):
    def steered():
        model = models.tiny_model("llama")
        own = model.get_submodule(layer).forward
        model.get_submodule(layer).forward = lambda x: -3 * own(x)
        return model

    if DEVICE == "cpu":
        use_onednn(monkeypatch)
    engine = TorchEngine(steered().to(DEVICE))
    assert engine.uses_fast_path
    assert_scores_plainly(engine, steered())


def test_shared_keys_never_meet_a_mask(monkeypatch):
    """CUDA would fall back to its slowest kernel."""
    engine, calls = TorchEngine(models.tiny_model("llama").to(DEVICE, torch.bfloat16)), set()
    attend = functional.scaled_dot_product_attention

    def watched(*tensors, **options):
        calls.add((options["attn_mask"] is not None, options["enable_gqa"]))
        return attend(*tensors, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    engine.score(mixed_batch())
    assert calls == {(True, False), (False, True)}
