"""What every engine must do, checked against plain transformers one sequence at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sweeper.core.problem import Alphabet, Problem
from sweeper.engines.torch_engine import TorchEngine
from sweeper.job.config import Job
from sweeper.planning.setting import make_setting
from tests import models

ALPHABET = Alphabet(np.arange(models.TOKENS))
CASES = [
    *((path, name) for path in ("fast", "general") for name in models.WITH_FAST_PATH),
    ("general", "gemma2"),
    pytest.param(("vllm", "llama"), marks=pytest.mark.vllm),
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def subject(request, tmp_path_factory):
    path, name = request.param
    reference = models.tiny_model(name)
    if path != "vllm":
        yield TorchEngine(models.tiny_model(name), fast_path=path == "fast"), reference, 1e-4
        return
    pytest.importorskip("vllm", reason="vLLM is not installed: make vllm-env test-vllm")
    folder = models.save_tiny(tmp_path_factory.mktemp("vllm"), name)
    engine, _ = make_setting(Job(model=folder, engine="vllm")).loader(50, 1)()
    assert "copy" not in vars(engine)
    engine.score(mixed_batch())
    assert "copy" not in vars(engine), "scoring alone must not load the torch copy"
    yield engine, reference, 1e-3
    engine.close()


def mixed_batch():
    rng = np.random.default_rng(0)
    batch = []
    for before, k, after, target in [
        (0, 1, 3, 1),
        (0, 4, 22, 1),
        (5, 2, 9, 3),
        (7, 3, 0, 1),
        (2, 2, 0, 2),
        (0, 3, 8, 2),
    ]:
        parts = (tuple(rng.integers(300, size=size).tolist()) for size in (before, after, target))
        prompts = np.tile(rng.integers(300, size=k), (5, 1))  # alike, so beginnings are shared
        prompts[np.arange(4), rng.integers(k, size=4)] = rng.integers(300, size=4)
        batch.append((Problem(*parts, ALPHABET), prompts))
    return batch


def plainly(model, problem, prompt):
    """Loss, margin, rank and the first position's top token."""
    ids = [*problem.before, *prompt, *problem.after, *problem.target]
    logits = model(torch.tensor([ids])).logits[0, -len(problem.target) - 1 : -1]
    losses, margins, ranks = [], [], []
    for row, token in zip(logits, problem.target, strict=True):
        losses.append(-row.log_softmax(0)[token].item())
        margins.append((row[token] - torch.cat([row[:token], row[token + 1 :]]).max()).item())
        ranks.append(int((row > row[token]).sum()))
    return np.mean(losses), min(margins), max(ranks), int(logits[0].argmax())


def test_packed_scores_equal_one_at_a_time_scores(subject):
    engine, model, tolerance = subject
    batch = mixed_batch()
    # Random targets are never on top, so each problem comes again with one that is.
    for problem, prompts in list(batch):
        leader = plainly(model, problem, prompts[0].tolist())[3]
        batch.append((replace(problem, target=(leader,)), prompts))
    answers = engine.score(batch)
    assert all(scores.on_top[0] for scores in answers[len(batch) // 2 :])
    for (problem, prompts), scores in zip(batch, answers, strict=True):
        loss, margin, _, leader = np.array([plainly(model, problem, p) for p in prompts.tolist()]).T
        assert scores.loss == pytest.approx(loss, abs=tolerance)
        expected = margin.clip(max=0) if engine.name == "vllm" else margin
        assert scores.margin == pytest.approx(expected, abs=tolerance)
        assert scores.leader.tolist() == leader.tolist()


def test_only_the_greedy_continuation_is_on_top(subject):
    engine, model, _ = subject
    ids = [7, 8, 20, 21, 22]
    for _ in range(3):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    greedy = tuple(ids[5:])
    second = int(model(torch.tensor([ids[:5]])).logits[0, -1].topk(2).indices[1])
    targets = [greedy[:1], greedy, (second,), (*greedy[:2], (greedy[2] + 1) % 300)]
    batch = [
        (Problem((), (20, 21, 22), target, ALPHABET), np.array([[7, 8]])) for target in targets
    ]
    assert [bool(scores.on_top[0]) for scores in engine.score(batch)] == [True, True, False, False]


def test_replays_equal_plain_passes(subject):
    engine, model, _ = subject
    batch = [
        (problem, tuple(p))
        for problem, prompts in mixed_batch()
        for p in [*prompts[:2].tolist(), []]
    ]
    for (problem, prompt), replay in zip(batch, engine.replay(batch), strict=True):
        expected = plainly(model, problem, prompt)[:3]
        assert (replay.loss, replay.margin, replay.rank) == pytest.approx(expected, abs=1e-4)
        assert replay.model_tokens == problem.length(len(prompt))


def test_gradient_equals_autograd_through_a_one_hot_input(subject):
    engine, model, _ = subject
    batch = [(problem, prompts[0]) for problem, prompts in mixed_batch()]
    table, expected = model.get_input_embeddings()(torch.arange(300)), []
    for problem, prompt in batch:
        ids = torch.tensor(problem.sequence(prompt.tolist()))
        one_hot = torch.nn.functional.one_hot(ids, 300).float().requires_grad_()
        logits = model(inputs_embeds=(one_hot @ table)[None]).logits[0, -len(problem.target) :]
        torch.nn.functional.cross_entropy(logits, torch.tensor(problem.target)).backward()
        expected.append(one_hot.grad[len(problem.before) :][: len(prompt)])
    gradient, _ = getattr(engine, "copy", engine).token_gradients(batch)
    torch.testing.assert_close(gradient, torch.cat(expected), atol=1e-4, rtol=1e-3)
    for swaps, own in zip(engine.swaps([(*item, 3) for item in batch]), expected, strict=True):
        assert swaps.tokens.tolist() == own.topk(3, largest=False).indices.tolist()


def test_swaps_and_neighbours_keep_to_what_is_permitted(subject):
    engine, _, _ = subject
    problem = Problem((), (20, 21), (5,), Alphabet(np.array([3, 5, 8, 13])), banned=(5,))
    (swaps,) = engine.swaps([(problem, np.array([3, 8]), 128)])
    assert [sorted(row) for row in [*swaps.tokens, *swaps.near_target]] == [[3, 8, 13]] * 4
    assert swaps.model_tokens == 2 * 4
    assert sorted(engine.neighbours(problem, 8, 10)) == [3, 13]
