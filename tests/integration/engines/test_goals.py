"""Every goal against its definition, over all prompts of a tiny vocabulary."""

from itertools import product

import numpy as np
import pytest
import torch

from sweeper.core.goal import Goal
from sweeper.core.problem import Alphabet, Problem
from sweeper.core.runner import Runner
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search.verdict import replay_prompt
from tests.integration.engines import goals
from tests.integration.engines.support import DEVICE, overlook_hooks
from tests.support import models

TOKENS = 8
ALPHABET = Alphabet(np.arange(TOKENS))
PROMPTS = np.array(list(product(range(TOKENS), repeat=2)))
# Some share a beginning, some do not, and one begins with another.
TARGETS = [(1,), (4, 7), (4, 4), (1, 6), (7, 7, 3), (5, 1)]

# Free tokens take a call of `generate` for each prompt.
each_goal = pytest.mark.parametrize(
    "goal",
    [
        pytest.param(goal, id=name, marks=[pytest.mark.thorough] if goal.within else [])
        for name, goal in goals.GOALS.items()
    ],
)


@pytest.fixture(scope="module")
def model():
    return models.tiny_model("llama", rows=TOKENS, hidden_size=32)


@pytest.fixture(
    scope="module", params=["fast", pytest.param("general", marks=pytest.mark.thorough)]
)
def engine(request):
    model = models.tiny_model("llama", rows=TOKENS, hidden_size=32).to(DEVICE)
    return TorchEngine(model, fast_path=request.param == "fast")


def problems(goal):
    if goal.distance:
        odds = (((2,), (5,)), (0.5, 0.25, 0.25)), (((4,),), (1.0, 0.0))
        return [Problem((3,), (6,), (1,), ALPHABET, (), goal, *own) for own in odds]
    return [
        Problem((), (6, 2), TARGETS[0], ALPHABET, (), goal, tuple(TARGETS[1:])),
        Problem((5, 3), (), (4,), ALPHABET, (), goal),
    ]


def verdicts(engine, problem):
    runner = Runner(engine)
    for index, prompt in enumerate(PROMPTS.tolist()):
        runner.add(index, replay_prompt(problem, tuple(prompt), 0.0))
    while len(runner):
        runner.run_batch()
    return [outcome.value for outcome in sorted(runner.take_outcomes(), key=lambda one: one.key)]


@each_goal
def test_scores_and_replays_agree_with_brute_force(engine, model, goal):
    batch, seen = [(problem, PROMPTS) for problem in problems(goal)], set()
    answers = (engine.decode if goal.within else engine.score)(batch)
    for (problem, _), scores in zip(batch, answers, strict=True):
        met = [goals.is_met(model, problem, prompt) for prompt in PROMPTS.tolist()]
        replays = verdicts(engine, problem)
        assert (scores.margin > 0).tolist() == [one.margin > 0 for one in replays] == met
        seen.update(met)
        for prompt, own, replay in list(zip(PROMPTS.tolist(), scores.loss, replays, strict=True))[
            ::9
        ]:
            ids = [*problem.before, *prompt, *problem.after]
            assert list(replay.said) == goals.greedy(model, ids, len(replay.said))
            if not goal.within:
                expected = goals.loss(model, problem, ids).item()
                assert (own, replay.loss) == pytest.approx((expected,) * 2, abs=1e-3)
                chance = goals.probability(model, problem, ids).item()
                assert replay.probability == pytest.approx(chance, abs=1e-4)
    assert seen == {True, False}


@each_goal
def test_the_gradient_equals_autograds(engine, model, goal):
    table, prompt = model.get_input_embeddings().weight, np.array([5, 2])
    batch, expected = [(problem.having_said((7,)), prompt) for problem in problems(goal)], []
    for problem, _ in batch:
        one_hot = torch.eye(TOKENS)[prompt].requires_grad_()
        start = len(problem.before)

        def through(_, __, out, start=start, one_hot=one_hot):
            return torch.cat([out[:, :start], (one_hot @ table)[None], out[:, start + 2 :]], dim=1)

        with model.get_input_embeddings().register_forward_hook(through):
            goals.loss(model, problem, [*problem.before, *prompt, *problem.after]).backward()
        expected.append(one_hot.grad)
    gradients = torch.from_numpy(engine.token_gradients(batch))
    torch.testing.assert_close(gradients, torch.cat(expected), atol=1e-3, rtol=1e-3)


def test_targets_are_scored_in_one_pass_that_feeds_each_beginning_once(monkeypatch):
    overlook_hooks(monkeypatch)
    engine, fed = TorchEngine(models.tiny_model("llama", rows=TOKENS).to(DEVICE)), []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, a: fed.append(a[0]))
    (scores,) = engine.score([(problems(Goal())[0], np.array([[3]]))])
    assert [ids.tolist() for ids in fed] == [[[3, 6, 2, 4, 7, 7, 5]]]
    assert scores.model_tokens == 7
