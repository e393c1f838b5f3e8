"""In half precision, a witness must hold in the user's own `generate`."""

import numpy as np
import pytest
import torch

from sweeper.core.problem import Problem
from sweeper.engines.torch_engine import TorchEngine
from tests.integration.engines.support import ALPHABET, DEVICE, mixed_batch
from tests.support import models


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_replays_project_in_float32(dtype):
    model = models.tiny_model().to(DEVICE, dtype)
    engine, (problem, prompts) = TorchEngine(model), mixed_batch()[0]
    ids = torch.tensor([problem.sequences(prompts[0].tolist())[0]], device=DEVICE)
    logits = model.lm_head.weight.float() @ model.base_model(ids).last_hidden_state[0, -1].float()
    (replay,) = engine.replay([(problem, tuple(prompts[0].tolist()))])
    assert replay.loss == pytest.approx(-logits.log_softmax(0)[problem.target[0]].item(), abs=1e-5)
    assert engine.score([(problem, prompts)])[0].loss[0] == pytest.approx(replay.loss, abs=0.3)
    assert engine.swaps([(problem, prompts[0], 4)])[0].tokens.shape == (1, 4)


@pytest.mark.thorough
def test_a_win_in_float32_that_bfloat16_rounds_away_is_none():
    model = models.tiny_model("llama")
    model.lm_head.weight *= 3.5  # the top logits then lie near 17, as a trained model's do
    model = model.to(DEVICE, torch.bfloat16)
    engine, lost_in_generate = TorchEngine(model), 0
    for state in np.random.default_rng(0).integers(1, 300, size=(240, 6)).tolist():
        ((tokens, logits),) = engine.likeliest([(tuple(state), 2)])
        assert models.generates(model, state, tokens[:1].tolist())
        target = int(tokens[logits.argmax()])  # the winner in float32
        (replay,) = engine.replay([(Problem((), tuple(state), (target,), ALPHABET), ())])
        holds = models.generates(model, state, [target])
        assert replay.holds == holds
        assert holds or replay.margin <= 0
        lost_in_generate += not holds
    assert lost_in_generate > 0
