"""The published searches that ours is compared with."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from sweeper.core.problem import Ids, Problem
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search.interface import Attempt, Context, Search
from sweeper.search.ladders import Step
from sweeper.search.methods.paper import gcg

LENGTHS = (0, 1, 2, 3, 4, 6, 8, 10)
"""The prompt lengths that the paper's Algorithm 1 tries."""
TROPT_METHODS = ("MAC", "ARCA")
MINIPROMPT_LONGEST = 5
"""MiniPrompt's longest prompt, as a multiple of the target's tokens."""

_GPT2_VOCABULARY = 50257
_GCG_TOP_TOKENS = 128
_MINIPROMPT_STRIDE = 5


def count_algorithm_1_tokens(state_length: int, k: int | None) -> int:
    """Work out what Algorithm 1 spends with GPT-2 on a pair that it reaches at k, or misses."""
    tokens = state_length
    for length in LENGTHS[1:]:
        if k is None or length <= k:
            # Greedy tries every token. GCG takes 34 steps, each of 768 candidates and a gradient.
            passes = _GPT2_VOCABULARY if length <= 3 else 34 * (768 + 2)
            tokens += passes * (state_length + length)
    return tokens


def run_tropt(
    python: str, model: str, pairs: pl.DataFrame, tokens: float, method: str, k: int, width: int
) -> tuple[list[int | None], float, float]:
    """Run one of TROPT's optimisers in another Python, with a mean of `tokens` for each pair.

    Returns each pair's k, and the mean tokens and seconds that a pair took.
    """
    request = {"method": method, "width": width, "k": k, "model": model}
    request |= {"pairs": pairs.rows(), "tokens": tokens * pairs.height}
    script = Path(__file__).with_name("tropt_rival.py")
    printed = subprocess.check_output([python, script], input=json.dumps(request), text=True)
    answer = json.loads(printed.splitlines()[-1])
    return answer["k"], answer["tokens"] / pairs.height, answer["seconds"] / pairs.height


def run_mean_gradient_gcg(
    engine: TorchEngine, problems: Sequence[Problem], prompt: Ids, width: int, seed: int
) -> Iterator[tuple[Ids, int]]:
    """Search for one prompt for all the problems. Each step yields the best, and the tokens so far."""
    rng, allowed, k = np.random.default_rng(seed), problems[0].allowed(), len(prompt)
    best_prompt, best_loss, spent = prompt, np.inf, 0
    while True:
        gradients = engine.token_gradients([(problem, prompt) for problem in problems])
        total = gradients.reshape(len(problems), k, -1).sum(axis=0)
        top = allowed[np.argsort(total[:, allowed], axis=1)[:, :_GCG_TOP_TOKENS]]
        places, candidates = rng.integers(k, size=width), np.tile(prompt, (width, 1))
        candidates[np.arange(width), places] = top[places, rng.integers(top.shape[1], size=width)]
        scores = [engine.score([(problem, candidates)])[0] for problem in problems]
        spent += sum(scored.model_tokens for scored in scores) // width * (width + 2)
        losses = np.mean([scored.loss for scored in scores], axis=0)
        prompt = candidates[losses.argmin()]
        if losses.min() < best_loss:
            best_prompt, best_loss = prompt, losses.min()
        yield best_prompt, spent


def run_miniprompt_gcg(context: Context, *, steps: int) -> Search:
    """Run GCG under a name that the evaluator ends at its first witness, as it does not `gcg`."""
    return gcg(context, steps=steps, top=250, batch=100)


@dataclass(frozen=True)
class MiniPrompt:
    """MiniPrompt's procedure as a ladder (Schwarzschild et al., arXiv:2404.15146).

    It goes down one after a hit and up five after a miss, between the longest miss and the
    shortest hit.
    """

    max_k: int
    steps: int = 200
    has_long_rungs: bool = True
    tries: None = None
    bank_budget: None = None

    @property
    def lengths(self) -> list[int]:
        return list(range(self.max_k + 1))

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None, has_bank: bool
    ) -> Iterator[tuple[int, Step]]:
        base, *tried = attempts
        missed = max((attempt.k for attempt in tried if not attempt.reached), default=0)
        longest = min(self.max_k, MINIPROMPT_LONGEST * (base.target_tokens or 1))
        hit = min((attempt.k for attempt in attempts if attempt.reached), default=longest + 1)
        k = hit - 1 if tried and tried[-1].reached else missed + _MINIPROMPT_STRIDE
        spent = sum(attempt.model_tokens for attempt in attempts)
        if missed < k < hit and not attempts[-1].cut_short:
            left = None if budget is None else budget - spent
            method = f"{__name__}:{run_miniprompt_gcg.__name__}"
            yield spent, Step(method, k, k, left, params={"steps": self.steps})
