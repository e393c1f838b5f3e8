import numpy as np
import polars as pl
import pytest
import torch

from sweeper.core.engine import OutOfMemory
from sweeper.core.problem import Alphabet, Problem
from sweeper.core.runner import Runner
from sweeper.core.task import Call
from sweeper.engines.torch_engine import TorchEngine
from sweeper.results.published import read_published
from tests.integration.engines.support import ALPHABET, mixed_batch, overlook_hooks
from tests.support import models
from tests.support.helpers import data


@pytest.fixture(autouse=True)
def hooks_only_watch(monkeypatch):
    overlook_hooks(monkeypatch)


def positions_through(module):
    counts = []
    module.register_forward_hook(lambda _, __, output: counts.append(output.shape[:-1].numel()))
    return counts


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_only_needed_positions_reach_the_output_layer(name):
    model = models.tiny_model(name).requires_grad_(True)
    engine, counts = TorchEngine(model), positions_through(model.get_output_embeddings())
    engine.score(batch := mixed_batch())
    assert counts[-1] == sum(len(prompts) * len(problem.target) for problem, prompts in batch)
    assert engine.uses_fast_path == (name in models.WITH_FAST_PATH)
    assert not any(weight.requires_grad for weight in model.parameters())


def test_fixed_tokens_in_front_are_computed_once():
    model = models.tiny_model("llama")
    engine, counts = TorchEngine(model), positions_through(model.get_input_embeddings())
    batch = [(Problem(tuple(range(30)), (1, 2), (3,), ALPHABET), np.arange(8)[:, None])]
    cold, warm = (engine.score(batch)[0] for _ in range(2))
    assert [(s.prefix_tokens, s.model_tokens) for s in (cold, warm)] == [(30, 8 * 3)] * 2
    assert sum(counts) == 30 + 2 * 8 * 3


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_nan_never_wins_or_spreads(fast_path):
    model = models.tiny_model("llama")
    problem, prompts = Problem((), (20, 21), (5,), ALPHABET), np.array([[9], [10]])
    others = [
        (Problem((1,), (20,), (5,), ALPHABET), prompts[1:]),
        (Problem((), (20, 21), (6,), ALPHABET), prompts[1:]),
    ]
    engine = TorchEngine(model, fast_path=fast_path)
    clean = engine.score(others)
    model.get_input_embeddings().weight[9] = torch.nan
    poisoned, *rest = engine.score([(problem, prompts), *others])
    assert poisoned.loss[0] == np.inf
    assert not poisoned.on_top[0]
    assert np.isfinite(poisoned.loss[1])
    assert [s.loss[0] for s in rest] == pytest.approx([s.loss[0] for s in clean], abs=1e-4)


def test_running_out_of_memory_halves_the_batch():
    model = models.tiny_model()
    engine, (problem, _) = TorchEngine(model), mixed_batch()[0]
    prompts, sizes = np.arange(300)[:, None], []
    expected = engine.score([(problem, prompts)])[0].loss

    def small_memory(_, args):
        sizes.append(args[0].numel())
        if args[0].numel() > 100:
            torch.empty(1 << 60, dtype=torch.uint8)

    def work():
        return (yield Call.score(problem, prompts))

    model.get_input_embeddings().register_forward_pre_hook(small_memory)
    with pytest.raises(OutOfMemory):
        engine.score([(problem, prompts)])
    runner = Runner(engine)
    runner.add("only", work())
    while len(runner):
        runner.run_batch()
    assert sizes[1:5] == [768, 384, 192, 96]
    assert runner.take_outcomes()[0].value.loss == pytest.approx(expected, abs=1e-4)


@pytest.mark.thorough
def test_gpt2_base_loss_agrees_with_the_published_table():
    rows = read_published(data("magic-words/gpt2-ground-truth.csv")).sample(40, seed=0)
    alphabet = Alphabet(np.arange(50257))
    batch = [
        (Problem((), tuple(x), tuple(y), alphabet), ()) for x, y in rows["x0_ids", "y_ids"].rows()
    ]
    losses = pl.Series(
        [replay.loss for replay in TorchEngine(models.load(models.GPT2)).replay(batch)]
    )
    assert (losses - rows["base_loss"]).abs().max() < 0.1


def test_remembered_neighbours_keep_to_each_pairs_own_bans():
    engine, free = TorchEngine(models.tiny_model()), Problem((), (20,), (5,), ALPHABET)
    nearest = engine.neighbours([(free, 5, 3)])[0].tolist()
    engine.neighbours([(free, 5, 3)])[0][:] = 0  # a search may do as it likes with its answer
    assert engine.neighbours([(free, 5, 3)])[0].tolist() == nearest
    banning = Problem((), (20,), (5,), ALPHABET, banned=(nearest[0],))
    assert engine.neighbours([(banning, 5, 2)])[0].tolist() == nearest[1:]
