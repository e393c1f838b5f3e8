"""The tasks with which `explore` finds new tokens."""

import numpy as np
import pytest
import torch

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.problem import Alphabet
from sweeper.engines.torch_engine import TorchEngine
from sweeper.execution.runner import Runner
from sweeper.search.explore_tasks import GrowTask
from tests.support import models

IDS = np.arange(models.TOKENS)
STATE, K = (40, 41, 42, 43), 3


def grown(model, sought, allowance):
    """With a single echo to try, so that anything more is the search's."""
    task = GrowTask("3/0", Pair(STATE, ()), K, (7,), sought, frozenset(), allowance, (0,))
    engine = TorchEngine(model)
    runner = Runner(engine)
    runner.add(task.key, task.work(engine, PromptConstraints(Alphabet(IDS), IDS)))
    while not (outcomes := runner.take_outcomes()):
        runner.run_batch()
    assert outcomes[0].failure is None
    return outcomes[0].value


@pytest.fixture(scope="module")
def rare_tokens():
    """Tokens that can be reached, but by one random prompt in a thousand."""
    prompts = np.random.default_rng(0).choice(IDS, (4000, K)).tolist()
    inputs = torch.tensor([[*prompt, *STATE] for prompt in prompts])
    counts = models.tiny_model()(inputs).logits[:, -1].argmax(1).bincount()
    return tuple(((counts >= 2) & (counts <= 4)).nonzero()[:4, 0].tolist())


def test_the_search_reaches_sought_tokens_that_echoes_miss(rare_tokens):
    model = models.tiny_model()
    witnesses = grown(model, rare_tokens, 4000)["witnesses"]
    assert len(rare_tokens) == 4
    assert {token for token, _, _ in witnesses} >= set(rare_tokens)
    for token, prompt, _ in witnesses:
        assert len(prompt) == K
        assert models.generates(model, [*prompt, *STATE], [token])


@pytest.mark.parametrize("allowance", [100, 300])
def test_the_search_uses_its_allowance_and_no_more(rare_tokens, allowance):
    spent = grown(models.tiny_model(), rare_tokens, allowance)["model_tokens"]
    assert allowance / 2 < spent <= allowance
