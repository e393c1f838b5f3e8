"""A pass that runs as a CUDA graph gives what it would kernel by kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sweeper.core.engine import OutOfMemory
from sweeper.core.goal import Goal
from sweeper.core.problem import Problem
from sweeper.engines import graphs
from sweeper.engines.packed import attention
from sweeper.engines.torch_engine import TorchEngine
from sweeper.engines.unbatched_decoder import Continuation, UnbatchedDecoder
from tests.integration.engines.support import (
    ALPHABET,
    DEVICE,
    loader,
    mixed_batch,
    one_hot_gradient,
    plainly,
    use_attention_kernel,
)
from tests.support import models

needs_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")
DENSE = [name for name in models.WITH_FAST_PATH if "moe" not in name and name != "mixtral"]


@pytest.fixture
def launches(monkeypatch):
    """Has an entry for each launch of a graph. On a CPU, a graph is its action, run again."""
    capture, launched = graphs.GraphPool.capture, []

    def counted(pool, action):
        graph = capture(pool, action) if DEVICE == "cuda" else action
        return graph and (lambda: launched.append(graph()))

    use_attention_kernel(monkeypatch)
    monkeypatch.setattr(graphs.GraphPool, "capture", counted)
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "DEVICES", {"cpu"})
        monkeypatch.setattr("sweeper.engines.unbatched_decoder.STREAMS", 0)
    return launched


@pytest.mark.parametrize("name", DENSE if DEVICE == "cuda" else ["llama"])
def test_graphs_score_and_differentiate_new_inputs(name, launches):
    model, engine = models.tiny_model(name), TorchEngine(models.tiny_model(name).to(DEVICE))
    for seed in range(3):
        # Fewer each time, so that the last batch's tokens lie in the spare places.
        batch = [(problem, prompts[:2]) for problem, prompts in mixed_batch(seed)[2 : 6 - seed]]
        for (problem, prompts), scores in zip(batch, engine.score(batch), strict=True):
            expected = [plainly(model, problem, prompt)[0] for prompt in prompts.tolist()]
            assert scores.loss == pytest.approx(expected, abs=1e-3)
        points = [(problem, prompts[0]) for problem, prompts in batch]
        expected = [one_hot_gradient(model, problem, ids.tolist()) for problem, ids in points]
        gradients = torch.from_numpy(engine.token_gradients(points))
        torch.testing.assert_close(gradients, torch.cat(expected), atol=1e-3, rtol=1e-3)
    assert len(launches) == 2 * 3  # after the first round: a score, a forward and a backward pass


def test_a_hook_that_comes_later_is_not_passed_over(launches):
    model = models.tiny_model("llama").to(DEVICE)
    engine, batch = TorchEngine(model), mixed_batch()[:1]
    before = [engine.score(batch)[0].loss for _ in range(2)][-1]
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
    assert engine.score(batch)[0].loss != pytest.approx(before, abs=0.01)
    assert len(launches) == 1


@needs_a_gpu
def test_a_model_as_a_replica_loads_it_runs_as_graphs(launches, tmp_path):
    engine, _ = loader(models.save_tiny(tmp_path, "llama"), dtype="bfloat16")()
    first, second = (engine.score(mixed_batch())[1].loss for _ in range(2))
    assert (first.tolist(), len(launches)) == (second.tolist(), 1)


@needs_a_gpu
def test_the_engine_goes_on_after_running_out_of_memory_in_a_capture(launches, monkeypatch):
    model, batch = models.tiny_model("llama").to(DEVICE), mixed_batch()
    engine, attend = TorchEngine(model), attention.TiledAttention._attend
    expected = engine.score(batch)[1].loss

    def too_much(*arguments):
        return attend(*arguments) + torch.empty(1 << 40, device=DEVICE)

    with monkeypatch.context() as patch, pytest.raises(OutOfMemory):
        patch.setattr(attention.TiledAttention, "_attend", too_much)
        engine.score(batch)
    for _ in range(3):
        assert engine.score(batch)[1].loss == pytest.approx(expected, abs=1e-4)
    assert len(launches) == 2


@needs_a_gpu
def test_a_pass_that_waits_for_the_card_is_refused_and_spoils_nothing():
    pool, number = graphs.GraphPool(), torch.ones(1, device=DEVICE)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert pool.capture(lambda: (number + 1).item()) is None
        double = pool.capture(lambda: number.mul_(2))
        double()
        double()
        assert number.item() == 4


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gpt2", "llama", "neox", "falcon-7b", "qwen3", "gemma2"])
@torch.no_grad()
def test_a_graph_of_a_replay_is_generate_bit_for_bit(name, dtype, launches):
    window = {"sliding_window": 10} if name == "qwen3" else {}
    model, rng = models.tiny_model(name, **window).to(DEVICE, dtype), np.random.default_rng(0)
    continuations = [
        Continuation(tuple(rng.integers(1, 300, size=length).tolist()), forced, steps)
        for length, forced, steps in [(5, (), 1), (6, (9,), 3), (6, (), 3), (12, (), 1)] * 4
    ]
    decoded = UnbatchedDecoder(model, may_use_graphs=True).decode(continuations, is_hooked=False)
    plain = UnbatchedDecoder(model, may_use_graphs=False).decode(continuations, is_hooked=False)
    assert all(map(torch.equal, decoded, plain))
    # Gemma 2's graph does not cap the float32 logits, nor does Qwen's keep to the window.
    assert len(launches) == {"gemma2": 1, "qwen3": 11}.get(name, 13)


@needs_a_gpu
@pytest.mark.parametrize("within", [0, 2])
def test_verdicts_from_graphs_are_those_of_generate(within, launches):
    model = models.tiny_model("llama").to(DEVICE, torch.bfloat16)
    engine, batch, expected = TorchEngine(model), [], []
    for index, state in enumerate(np.random.default_rng(0).integers(1, 300, (24, 6)).tolist()):
        ids = torch.tensor([state], device=DEVICE)
        greedy = {"max_new_tokens": 2, "do_sample": False, "eos_token_id": None}
        first, second = model.generate(ids, attention_mask=ids > 0, **greedy)[0, 6:].tolist()
        problem = Problem((), tuple(state), (first, (second + index % 2) % 300), ALPHABET)
        batch.append((replace(problem, goal=Goal(within=within)), ()))
        expected.append(index % 2 == 0)
    assert [replay.holds for replay in engine.replay(batch)] == expected
    assert len(launches) > 20
