"""With a user's hooks, and with rotations that change, every answer is that of `generate` alone."""

from contextlib import contextmanager
from dataclasses import replace
from functools import wraps

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from sweeper.core.errors import InputError
from sweeper.core.goal import Goal
from sweeper.core.problem import Problem
from sweeper.engines.hooks import find_hooks
from sweeper.engines.patching import patch_attributes
from sweeper.engines.torch_engine import TorchEngine
from tests.integration.engines.support import ALPHABET, DEVICE, mixed_batch
from tests.support import models

LAST, EVERYWHERE = np.s_[:, -1], np.s_[:, :]
ROTATIONS = {
    "longrope": lambda: models.tiny_model(
        "phi3",
        original_max_position_embeddings=16,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "original_max_position_embeddings": 16,
            "short_factor": [1.0] * 16,
            "long_factor": [4.0] * 16,
        },
    ),
    "dynamic": lambda: models.tiny_model(
        "llama",
        max_position_embeddings=16,
        rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0},
    ),
}


def push(hidden, where=LAST, strength=3.0):
    vector = torch.randn(hidden.shape[-1], generator=torch.Generator().manual_seed(1))
    hidden[where] += strength * vector.to(hidden)
    return hidden


def after(path, where=LAST, strength=3.0):
    def hook(_, __, output):
        push(output, where, strength)

    return lambda model: model.get_submodule(path).register_forward_hook(hook)


def before_a_layer(model):
    return model.model.layers[1].register_forward_pre_hook(lambda _, args: (push(args[0]),))


def on_every_module(model):
    def hook(module, _, output):
        if module is model.model.layers[0]:
            push(output)

    return nn.modules.module.register_module_forward_hook(hook)


def in_place_of_forward(model):
    forward = model.model.layers[0].forward
    steered = wraps(forward)(lambda *args, **kwargs: push(forward(*args, **kwargs)))
    return patch_attributes([(model.model.layers[0], "forward", steered)])


@contextmanager
def in_a_wrapper(model):
    class Steered(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, hidden):
            return push(self.inner(hidden))

    model.model.layers[0].mlp = Steered(model.model.layers[0].mlp)
    yield


def only_when(condition, where):
    def hook(_, __, output):
        if condition(output.shape[1]):
            push(output, where)

    return lambda model: model.model.layers[0].register_forward_hook(hook)


HOOKS = {
    "last position": after("model.layers.0"),
    "first row": after("model.layers.0", np.s_[0, -1]),
    "first position": after("model.layers.0", np.s_[:, 0]),
    "all positions": after("model.layers.0", EVERYWHERE),
    "embedding": after("model.embed_tokens"),
    "output layer": after("lm_head"),
    "pre-hook": before_a_layer,
    "global": on_every_module,
    "forward": in_place_of_forward,
    "wrapper": in_a_wrapper,
    "only the steps": only_when(lambda length: length == 1, LAST),
    "only the input": only_when(lambda length: length > 1, np.s_[:, 0]),
}


def generated(model, ids, target, steps=None):
    """The logits [steps, vocabulary] of plain `generate`, which is kept to `target` while it lasts."""

    def allowed(_, so_far):
        return list(target[len(so_far) - len(ids) :][:1] or range(models.TOKENS))

    inputs = torch.tensor([ids], device=model.device)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=steps or len(target),
        prefix_allowed_tokens_fn=allowed,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).cpu()


def input_of(problem, prompt):
    return [*problem.before, *prompt, *problem.after]


def loss_in_generate(model, problem, prompt):
    logits = generated(model, input_of(problem, prompt), problem.target)
    return nn.functional.cross_entropy(logits, torch.tensor(problem.target)).item()


def assert_all_answers_are_generates(engine, batch, reference):
    """`reference` gives a model to call `generate` on."""
    requests = [(problem, tuple(prompt)) for problem, rows in batch for prompt in rows.tolist()]
    expected = [loss_in_generate(reference(), *request) for request in requests]
    scored = np.concatenate([scores.loss for scores in engine.score(batch)])
    assert scored == pytest.approx(expected, abs=2e-3)
    assert [replay.loss for replay in engine.replay(requests)] == pytest.approx(expected, abs=2e-3)

    inputs = [input_of(problem, prompts[0].tolist()) for problem, prompts in batch]
    said = [tuple(generated(reference(), ids, (), 3).argmax(1).tolist()) for ids in inputs]
    ranked = engine.likeliest([(tuple(ids), 1) for ids in inputs])
    assert [tokens[0] for tokens, _ in ranked] == [tokens[0] for tokens in said]
    later = [
        (replace(problem, target=tokens[2:], goal=Goal(within=2)), prompts)
        for (problem, prompts), tokens in zip(batch, said, strict=True)
    ]
    replays = engine.replay([(problem, tuple(prompts[0].tolist())) for problem, prompts in later])
    for scores, replay, tokens in zip(engine.decode(later), replays, said, strict=True):
        assert scores.said[0] == replay.said == tokens[: len(replay.said)]
        assert scores.margin[0] == pytest.approx(replay.margin, abs=2e-3)
        assert replay.holds and replay.margin > 0


@pytest.mark.parametrize("name", HOOKS)
def test_scores_replays_and_decoding_are_those_of_generate(name):
    model = models.tiny_model("llama").to(DEVICE)
    with HOOKS[name](model):
        batch = [(problem, prompts[:2]) for problem, prompts in mixed_batch()[2:]]
        assert_all_answers_are_generates(engine := TorchEngine(model), batch, lambda: model)
        assert engine.uses_fast_path == (name == "all positions")
        assert not engine.proves_misses


@pytest.mark.parametrize("name", ["last position", "first row", "embedding", "only the steps"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_the_gradient_is_the_slope_of_the_loss_in_generate(name, use_cache):
    model, batch = models.tiny_model("llama").to(DEVICE), []
    model.generation_config.use_cache = use_cache
    for target, others in (((7, 8, 9), ()), ((7, 8), ((30, 31),))):
        batch.append((Problem((3, 4), (5,), target, ALPHABET, others=others), np.array([20, 21])))
    table = model.get_input_embeddings().weight

    def loss_with(problem, share):
        """Some of token 40 is added to the prompt's last."""
        with torch.no_grad():
            kept = table[21].clone()
            table[21] += share * table[40]
            each = [
                -len(y) * loss_in_generate(model, replace(problem, target=y), [20, 21])
                for y in problem.targets
            ]
            table[21] = kept
        return -np.logaddexp.reduce(each) / len(problem.target)

    with HOOKS[name](model):
        gradients = TorchEngine(model).token_gradients(batch)[1::2, 40]
        slopes = [(loss_with(p, 0.005) - loss_with(p, -0.005)) / 0.01 for p, _ in batch]
    assert gradients == pytest.approx(slopes, rel=0.03, abs=2e-3)


def test_a_hook_may_change_in_place_what_the_backward_pass_needs():
    model = models.tiny_model("llama", hidden_act="relu").to(DEVICE)
    problem, prompts = mixed_batch()[0]
    with after("model.layers.0.mlp.act_fn", EVERYWHERE)(model):
        assert np.abs(TorchEngine(model).token_gradients([(problem, prompts[0])])).max() > 0


def test_a_hook_that_comes_after_the_engine_counts_and_so_does_its_removal():
    model, batch = models.tiny_model("llama").to(DEVICE), mixed_batch()[2:4]
    engine = TorchEngine(model)
    engine.score(batch)  # which caches the prefixes
    for name in ("all positions", "global"):
        with HOOKS[name](model):
            assert_all_answers_are_generates(engine, batch, lambda: model)
    assert_all_answers_are_generates(engine, batch, lambda: model)
    assert engine.uses_fast_path and engine.proves_misses


def test_a_hook_that_acts_only_far_into_an_input_is_tried_there():
    model = models.tiny_model("llama").to(DEVICE)
    batch = [(Problem((), tuple(range(1, 50)), (5,), ALPHABET), np.array([[7], [8]]))]
    with only_when(lambda length: 40 < length < 64, LAST)(model):
        assert_all_answers_are_generates(TorchEngine(model), batch, lambda: model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("where", "is_packed"), [(EVERYWHERE, True), (LAST, False)])
def test_rounding_is_told_from_a_weak_hook_in_half_precision(dtype, where, is_packed):
    model = models.tiny_model("llama").to(DEVICE, dtype)
    with after("model.layers.0", where, strength=0.5)(model):
        assert TorchEngine(model).uses_fast_path == is_packed


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_transformers_own_hooks_and_wrappers_are_not_a_users(name):
    model = models.tiny_model(name)
    model(torch.tensor([[1, 2]]), output_hidden_states=True)  # which leaves hooks on it
    assert find_hooks(list(model.modules())) == []


def test_accelerates_and_pefts_wrappers_are_not_a_users_but_what_they_wrap_may_be():
    hooks, peft = pytest.importorskip("accelerate.hooks"), pytest.importorskip("peft")
    model = models.tiny_model("llama")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    hooks.attach_execution_device_hook(model, "cpu")
    assert find_hooks(list(model.modules())) == []

    class Steering(hooks.ModelHook):
        def post_forward(self, module, output):
            return push(output)

    hooks.add_hook_to_module(model.model.layers[0], Steering(), append=True)
    assert len(find_hooks(list(model.modules()))) == 1


def test_a_model_that_cannot_generate_is_refused():
    with pytest.raises(InputError, match="has no `generate`"):
        TorchEngine(transformers.LlamaModel(models.tiny_model("llama").config))


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotations_that_depend_on_length_are_those_of_each_sequence_alone(name):
    """Inputs above the switch, at it, just under it, and with a target that crosses it."""
    sizes = [(30, 1), (20, 2), (16, 1), (15, 1), (14, 4), (9, 2)]
    batch = [
        (Problem((), tuple(range(1, length)), (5, 6, 7, 8)[:target], ALPHABET), np.array([[7]]))
        for length, target in sizes
    ]
    engine = TorchEngine(ROTATIONS[name]().to(DEVICE))
    assert_all_answers_are_generates(engine, batch, lambda: ROTATIONS[name]().to(DEVICE))


def test_a_short_request_is_packed_beside_one_that_changes_the_rotations():
    engine, prompts = TorchEngine(ROTATIONS["longrope"]().to(DEVICE)), np.array([[7]])
    batch = [(Problem((1, 2, 3), (4,) * length, (5,), ALPHABET), prompts) for length in (2, 30)]
    assert [scores.prefix_tokens for scores in engine.score(batch)] == [3, 0]
