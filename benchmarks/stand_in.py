"""An exact engine with no model, for measuring and testing the scheduling around it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.core.engine import Limit, Replay, Scores, Surprisals, TopKGradients, Written
from sweeper.core.problem import Floats, Ids, Problem, Tokens

TEN_ATTEMPTS: dict[str, Any] = {"free": 0.05, "steering": 0.9, "least_k": 10}
"""With these, a pair takes about as many attempts as in a real search."""


def write_random_pairs(folder: Path, count: int) -> Path:
    ids = np.random.default_rng(0).integers(50257, size=(count, 19), dtype=np.int32)
    import polars as pl  # which a replica that loads the stand-in does without

    frame = pl.DataFrame({"x0_ids": ids[:, :18], "y_ids": ids[:, 18:]})
    frame.select(pl.all().arr.to_list()).write_parquet(path := folder / "pairs.parquet")
    return path


@dataclass(frozen=True)
class StandIn:
    """Its answers are hashes of the input, so batching cannot change them. It is its own loader."""

    free: float = 0.25
    """The share of pairs that need no prompt."""
    steering: float = 0.1
    """The share of prompts that are witnesses."""
    spread: float = 6.0
    """How far below 0 the margins of the others lie."""
    scale: float | None = None
    """That of its logits; by default a quarter of `spread`."""
    least_k: int = 1
    """Shorter prompts miss by far."""
    tokens_per_second: float | None = None
    batch_tokens: int = 768
    least_batch_tokens: int = 0
    batches_in_flight: int = 1
    rounding: float = 0.0
    proves_misses: bool = True
    prefix_weight: float = 1.0
    bulk_prompts: int | None = None
    parameters: int = 10**8
    name: str = "stand-in"

    def __call__(self) -> tuple["StandIn", str]:
        return self, "a stand-in"

    def margin(self, problem: Problem, prompt: Sequence[int]) -> float:
        draw = hash((problem.after, problem.target, *prompt)) % 2**20 / 2**20
        if 0 < len(prompt) < self.least_k:
            return float(np.float32(-self.spread * (5 + draw)))
        hit = draw < (self.steering if len(prompt) else self.free)
        return 1.0 if hit else float(np.float32(-self.spread * draw))

    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> list[Scores]:
        answers = []
        for problem, prompts in batch:
            margin, beside = self._margins(problem, prompts), None
            if problem.beside:
                each = [
                    self._margins(replace(problem, target=(y,)), prompts) for y in problem.beside
                ]
                beside = np.stack([2 - np.transpose(each), np.transpose(each)], axis=1)
            cost = len(prompts) * problem.length(prompts.shape[1])
            answers.append(Scores(2 - margin, margin, prompts[:, 0], cost, beside=beside))
        self._take_time(answers)
        return answers

    def score_bulk(self, batch: Sequence[tuple[Problem, Ids]]) -> list[Scores]:
        return self.score(batch)

    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> list[TopKGradients]:
        answers = []
        for problem, prompt, top in batch:
            allowed = problem.allowed()
            places = (
                prompt.sum()
                + 7 * np.arange(len(prompt))[:, None]
                + np.arange(min(top, len(allowed)))
            )
            tokens = allowed[places % len(allowed)]
            answers.append(TopKGradients(tokens, tokens[:, ::-1], 2 * problem.length(len(prompt))))
        self._take_time(answers)
        return answers

    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> list[Replay]:
        answers = []
        for problem, prompt in batch:
            margin = self.margin(problem, prompt)
            cost = problem.length(len(prompt))
            rank, scale = int(margin < 0), self.scale or self.spread / 4
            answers.append(Replay(2 - margin, margin, rank, cost, scale=scale, holds=margin > 0))
        self._take_time(answers)
        return answers

    def replay_alone(self, batch: Sequence[tuple[Problem, Tokens]]) -> list[Replay]:
        return self.replay(batch)

    def decode(self, batch: Sequence[tuple[Problem, Ids]]) -> list[Scores]:
        raise NotImplementedError("the stand-in says nothing")

    def write(self, batch: Sequence[tuple[Problem, Ids, Limit]]) -> list[Written]:
        raise NotImplementedError("a stand-in writes no text")

    write_alone = write

    def surprisals(self, batch: Sequence[tuple[Problem, Ids]]) -> list[Surprisals]:
        raise NotImplementedError("a stand-in expects nothing of a prompt")

    def likeliest(self, batch: Sequence[tuple[Tokens, int]]) -> list[tuple[Ids, Floats]]:
        raise NotImplementedError("the stand-in has no ranking of tokens")

    def neighbours(self, batch: Sequence[tuple[Problem, int, int]]) -> Sequence[Ids]:
        return [problem.allowed()[:count] for problem, _, count in batch]

    def activations(self, batch: Sequence[tuple[Ids]]) -> list[Floats]:
        return [
            np.sin(ids[:, :, None, None] * np.arange(1, 5)).astype(np.float32) for (ids,) in batch
        ]

    def shortlist(self, batch: Sequence[tuple[Problem, Ids, Floats, int]]) -> list[list[Ids]]:
        return [
            [np.setdiff1d(problem.allowed(), column)[:top] for column in prompts.T]
            for problem, prompts, _, top in batch
        ]

    def close(self) -> None:
        pass

    def _margins(self, problem: Problem, prompts: Ids) -> Floats:
        return np.array([self.margin(problem, row) for row in prompts.tolist()], np.float32)

    def _take_time(self, answers: Sequence[Scores | TopKGradients | Replay]) -> None:
        if self.tokens_per_second:
            time.sleep(sum(answer.model_tokens for answer in answers) / self.tokens_per_second)
