"""Attention on a packed row, against attention on each sequence alone in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from sweeper.core.goal import Goal
from sweeper.core.problem import Problem
from sweeper.engines.families import SOFT_CAP, WINDOW, Family
from sweeper.engines.packed import prefix_cache
from sweeper.engines.packed.attention import Attention
from sweeper.engines.packed.packing import pack
from sweeper.engines.torch_engine import TorchEngine
from tests.integration.engines.support import ALPHABET, DEVICE, plainly
from tests.support import models

FAMILY = Family(options=(WINDOW, SOFT_CAP))
SLOTS = 100
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def varied_packing():
    """Prefixes, shared beginnings, a tree, a repeated prompt, and long sequences."""
    tree = {"target": (1, 2, 3), "others": ((4, 5), (1, 6, 7, 8))}
    return pack(
        [
            (Problem((), (9,) * 63, (1,), ALPHABET), np.array([[1, 2]])),
            (Problem((7,) * 35, (9,) * 4, alphabet=ALPHABET, **tree), np.array([[1, 2], [1, 3]])),
            (Problem((8,), (), (1,), ALPHABET), np.array([[1, 2], [1, 2], [3, 2]])),
        ]
    )


def alone(packing, rows, cached, slots, window, cap):
    query, key, value = rows
    output, repeats = torch.zeros_like(query), query.shape[1] // key.shape[1]
    for path in np.split(packing.paths, packing.starts[1:]):
        places, prefix = path[path >= 0], slots[~path[path < 0]]
        keys, values = (
            torch.cat([before[prefix], part[places]]).repeat_interleave(repeats, 1)
            for before, part in zip(cached, (key, value), strict=True)
        )
        scores = torch.einsum("qhd,khd->hqk", query[places], keys) / query.shape[2] ** 0.5
        scores = cap * (scores / cap).tanh() if cap else scores
        behind = torch.arange(len(prefix), len(path))[:, None] - torch.arange(len(path))
        scores = scores.masked_fill((behind < 0) | (behind >= (window or len(path))), -torch.inf)
        output[places] = torch.einsum("hqk,khd->qhd", scores.softmax(2), values)
    return output


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window", "cap", "dtype"),
    [
        (2, 2, 16, None, None, torch.float32),
        (4, 2, 24, 5, 2.0, torch.float32),
        (3, 1, 128, 40, None, torch.float32),
        (2, 1, 64, None, None, torch.float16),
        (71, 1, 64, None, None, torch.bfloat16),
        (8, 4, 256, 33, 50.0, torch.bfloat16),
    ],
)
def test_outputs_and_gradients_are_those_of_each_sequence_alone(
    heads, key_heads, size, window, cap, dtype
):
    torch.manual_seed(0)
    packing, slots = varied_packing(), np.random.default_rng(0).permutation(SLOTS)[:36]
    *rows, d_output = (
        torch.randn(len(packing.ids), count, size).to(dtype)
        for count in (heads, key_heads, key_heads, heads)
    )
    cached = torch.randn(2, SLOTS, key_heads, size).to(dtype)

    def with_gradients(attend, *kind_of_tensor):
        inputs = [part.to(*kind_of_tensor).detach().requires_grad_() for part in rows]
        output = attend(inputs)
        return [output, *torch.autograd.grad(output, inputs, d_output.to(output))]

    cache = [tuple(cached.to(DEVICE))]
    attention = Attention(FAMILY, cache, packing, slots)
    actual = with_gradients(lambda x: attention(*x, {WINDOW: window, SOFT_CAP: cap}), DEVICE)
    expected = with_gradients(
        lambda x: alone(packing, x, cached.double(), slots, window, cap), torch.float64
    )
    for ours, reference in zip(actual, expected, strict=True):
        assert (ours.cpu() - reference).norm() / reference.norm() < TOLERANCES[dtype]


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("length", [33, 65, 97, 129])
@pytest.mark.parametrize("head_size", [32, 256])
def test_a_single_key_head_is_right_and_never_has_a_stride_of_0(
    length, head_size, fast_path, monkeypatch
):
    """These are the lengths at which torch 2.13's memory-efficient kernel gets that stride wrong."""
    shape = {"num_key_value_heads": 1, "head_dim": head_size, "sliding_window": 20}
    model = models.tiny_model("mistral", max_position_embeddings=256, **shape)
    rng = np.random.default_rng(0)
    before, after = (tuple(rng.integers(300, size=size).tolist()) for size in (3, length - 5))
    problem, prompt = Problem(before, after, (5,), ALPHABET), (7, 8)
    expected, strides = plainly(model, problem, prompt)[0], []
    engine, attend = (
        TorchEngine(model.to(DEVICE), fast_path=fast_path),
        functional.scaled_dot_product_attention,
    )

    def watched(query, key, value, **options):
        strides.extend([*key.stride(), *value.stride()])
        return attend(query, key, value, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    losses = [
        engine.score([(problem, np.array([prompt]))])[0].loss[0],
        engine.replay([(problem, prompt)])[0].loss,
        engine.replay_alone([(problem, prompt)])[0].loss,
    ]
    engine.swaps([(problem, np.array(prompt), 3)])
    engine.decode(
        [(Problem(before, after, (5,), ALPHABET, goal=Goal(within=1)), np.array([prompt]))]
    )
    assert losses == pytest.approx([expected] * 3, abs=2e-3)
    assert min(strides) > 0


def test_replays_attend_as_the_users_generate_will(monkeypatch):
    """On an H100, torch's first choice is cuDNN, which rounds in its own way."""
    engine = TorchEngine(models.tiny_model("llama").to(DEVICE), fast_path=False)
    attend, may_use_cudnn = functional.scaled_dot_product_attention, []

    def watched(*tensors, **options):
        may_use_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*tensors, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    problem = Problem((), (20, 21), (5,), ALPHABET)
    engine.score([(problem, np.array([[7]]))])
    engine.replay_alone([(problem, (7,))])
    assert may_use_cudnn == [False, False, True, True]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_prefixes_stay_right_as_their_cache_grows_and_starts_anew(monkeypatch):
    monkeypatch.setattr(prefix_cache, "_CPU_BYTES", 400 * 1024)  # 400 of this model's tokens
    model, rng = models.tiny_model("llama"), np.random.default_rng(0)
    engine, prompts = TorchEngine(models.tiny_model("llama").to(DEVICE)), np.array([[7, 8]])
    problems = [
        Problem(tuple(before), (20,), (5,), ALPHABET)
        for before in rng.integers(300, size=(12, 50)).tolist()
    ]
    expected = np.array([plainly(model, problem, [7, 8])[0] for problem in problems])
    for count in (2, 2, 2, 3, 3, 3, 3, 3, 12, 3):
        chosen = rng.permutation(len(problems))[:count]
        answers = engine.score([(problems[index], prompts) for index in chosen])
        assert [scores.loss[0] for scores in answers] == pytest.approx(expected[chosen], abs=1e-3)
