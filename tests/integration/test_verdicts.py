"""What counts as a witness, and which model may resume a run, as a user of `Searcher` meets them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.stand_in import StandIn
from sweeper import InputError, Searcher
from sweeper.core.constraints import Pair
from sweeper.core.problem import Problem
from sweeper.core.runner import Runner
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.fingerprint import behaves_as
from sweeper.search.climb import climb
from sweeper.search.explore_tasks import ScanTask, UnpromptedTask
from sweeper.search.ladders import PAPER, ListedLadder
from sweeper.search.pair_requests import PairRequest, Verify
from tests.integration.engines.test_hooks import HOOKS, LAST, after, generated, only_when
from tests.support import models
from tests.support.helpers import thorough
from tests.support.searches import FAST, RULES, STATE, attempts_of

STATES = np.random.default_rng(0).integers(1, 300, size=(60, 6)).tolist()


def result_of(task, engine, constraints=RULES):
    runner = Runner(engine)
    runner.add(task.key, task.work(engine, constraints))
    while len(runner):
        runner.run_batch()
    return runner.take_outcomes()[0].value


def reached_in_generate(model, searcher):
    """Targets of two tokens that some prompt is known to give, after states of several lengths."""
    states = [state[: 3 + number % 4] for number, state in enumerate(STATES[:8])]
    pairs = [(x0, generated(model, [9, *x0], (), 2).argmax(1).tolist()) for x0 in states]
    results = searcher.sweep(pairs, budget=6000, max_k=1, progress=False).results()
    models.assert_witnesses_hold(model, results)
    return results["k"].count()


@pytest.mark.parametrize("dtype", [torch.float32, *thorough(torch.bfloat16)], ids=str)
def test_a_hook_added_between_calls_is_searched_with_and_its_witnesses_hold(dtype):
    model = models.tiny_model("llama").to(dtype)
    searcher = Searcher(model, models.tiny_tokenizer(), min_margin=1e-4)
    without = reached_in_generate(model, searcher)
    with HOOKS["last position"](model):
        assert reached_in_generate(model, searcher) >= without - 1 >= 6


def test_a_universal_prompt_and_an_exploration_are_judged_with_the_hook():
    model = models.tiny_model("llama")
    with HOOKS["last position"](model):
        engine, said = TorchEngine(model), generated(model, [9, *STATE], (), 3).argmax(1).tolist()
        assert result_of(PairRequest(0, Pair(STATE, tuple(said)), Verify((9,))), engine).reached
        witnesses = result_of(ScanTask("1/0", Pair(STATE, (0,)), 0), engine)["witnesses"]
        leaders = {int(generated(model, [u, *STATE], (), 1).argmax()) for u in range(300)}
        assert {token for token, _, _ in witnesses} == leaders
        assert all(models.generates(model, [*u, *STATE], [y]) for y, u, _ in witnesses)


def test_in_bfloat16_k_is_0_exactly_where_generate_says_the_target():
    model = models.tiny_model("llama")
    model.lm_head.weight *= 3.5  # the top logits then lie near 17, as a trained model's do
    model = model.bfloat16()
    pairs = [(x0, [y]) for x0 in STATES for y in generated(model, x0, (), 1)[0].topk(2)[1].tolist()]
    searcher = Searcher(model, models.tiny_tokenizer())
    results = searcher.sweep(pairs, budget=10, progress=False).results()
    needs_none = results["k"].eq_missing(0)
    assert needs_none.to_list() == [models.generates(model, *pair) for pair in pairs]
    assert results.filter(needs_none)["margin"].min() < 0.25


def test_neither_the_margin_nor_the_text_rules_apply_with_no_prompt():
    model = models.tiny_model()
    engine, said = TorchEngine(model), int(generated(model, STATE, (), 1).argmax())
    constraints, pair = (
        replace(RULES, min_margin=50, fits_template=lambda *_: False),
        Pair(STATE, (said,)),
    )
    assert attempts_of(engine, FAST, said, 100, constraints)[0].reached
    assert result_of(PairRequest(0, pair, Verify(())), engine, constraints).reached
    assert result_of(UnpromptedTask("0/0", pair), engine, constraints)["witnesses"][0][:2] == [
        said,
        [],
    ]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_half_precision_replay_is_the_same_in_any_batch(name):
    engine = TorchEngine(models.tiny_model(name).bfloat16())
    batch = [
        (Problem((), tuple(state * (1 + number)), (5, 6), RULES.alphabet), (9,))
        for number, state in enumerate(STATES[:9])
    ]
    replays = list(engine.replay(batch))
    assert replays == [engine.replay([request])[0] for request in batch]
    for (problem, _), replay in zip(batch, replays, strict=True):
        logits = generated(engine.model, [9, *problem.after], (5, 6))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([5, 6])).item()
        assert 0 < abs(replay.loss - loss) < 0.05  # by the output layer's rounding


@pytest.mark.parametrize(("prompt", "threshold"), [((), 0.0), ((9,), 0.5)])
def test_a_verdict_within_rounding_of_its_threshold_is_made_alone(prompt, threshold):
    def is_reached(in_a_batch):
        class Rounded(StandIn):
            def replay(self, batch):
                (replay,) = super().replay(batch)
                return [replace(replay, margin=threshold + in_a_batch, holds=True, rounding=0.01)]

            def replay_alone(self, batch):
                return super().replay(batch)

        question = PairRequest(0, Pair(STATE, (5,)), Verify(prompt))
        constraints = replace(RULES, min_margin=0.5)
        return result_of(question, Rounded(free=0, steering=0), constraints).reached

    assert (is_reached(0.005), is_reached(0.02)) == (False, True)


def test_where_the_logits_are_large_a_miss_within_their_rounding_proves_nothing():
    model = models.tiny_model("llama")
    logits = model(torch.tensor([[token, *STATE] for token in range(300)])).logits[:, -1]
    target = int(logits.mean(0).argmin())
    model.lm_head.bias = torch.nn.Parameter(torch.full((300,), 1000.0), requires_grad=False)
    model.lm_head.bias[target] += (logits.amax(1) - logits[:, target]).min()
    proofs = []
    for step in (0.0035, 1.0):
        model.lm_head.bias[target] -= step
        proofs.append(attempts_of(TorchEngine(model), ListedLadder(PAPER.rungs[:1]), target)[-1])
    assert [(scan.reached, scan.exhausted) for scan in proofs] == [(False, False), (False, True)]


@pytest.mark.thorough
def test_with_one_sequence_a_batch_every_number_is_the_same_among_other_pairs():
    engine = TorchEngine(models.tiny_model("llama").bfloat16())
    pairs = {f"{y:x}": Pair(tuple(STATES[y][: 2 + y]), (5, y)) for y in range(4)}
    together, apart = (
        climb(engine, RULES, FAST, pairs, budget=400, batch_tokens=1, at_once=n) for n in (4, 1)
    )
    assert together == apart


@pytest.mark.parametrize(
    ("first", "other"),
    [
        (after("model.layers.0", LAST, 0.3), after("model.layers.0", LAST, 0.27)),
        (after("model.layers.0", LAST, 0.1), None),
        (None, after("model.layers.0", LAST, 0.1)),
        (None, only_when(lambda length: length == 1, LAST)),
        (after("lm_head", np.s_[:, :], 0.02), after("lm_head", np.s_[:, :], 0.04)),
    ],
    ids=["weaker", "removed", "added", "only the steps", "output layer"],
)
def test_a_run_in_bfloat16_resumes_with_its_own_hook_and_no_other(first, other, tmp_path):
    def sweep(hook):
        model = models.tiny_model("llama").bfloat16()
        if hook:
            hook(model)
        searcher = Searcher(model, models.tiny_tokenizer())
        return searcher.sweep([([5, 6], [7])], out=tmp_path, budget=10, progress=False)

    assert sweep(first).manifest["run_id"] == sweep(first).manifest["run_id"]
    with pytest.raises(InputError, match="other hooks"):
        sweep(other)


def test_a_model_without_hooks_may_round_as_other_hardware_would():
    searcher = Searcher(models.tiny_model("llama").bfloat16(), models.tiny_tokenizer())
    run = searcher.sweep([([5, 6], [7])], budget=10, progress=False)
    model = run.manifest["model"]
    for shift, is_alike in ((0.3, True), (3, False)):
        moved = [number + shift for number in model["probe"]]
        assert behaves_as(model, model | {"probe": moved}) == is_alike
        assert behaves_as({"probe": moved[:64]}, model) == is_alike
