"""Scores a replica's first batches with both vLLM and its torch copy, and goes on with the faster."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from sweeper.core.engine import Scores
from sweeper.core.problem import Ids, Problem
from sweeper.engines.vllm_engine import VllmEngine, can_score

log = logging.getLogger(__name__)

ROUNDS = 4
"""Each engine's best round counts, since the first ones compile kernels and fill caches."""


class RacingEngine:
    """All but `score` is the winner's, or vLLM's while they race."""

    def __init__(self, vllm: VllmEngine) -> None:
        self._vllm = vllm
        self._chosen: Any = vllm
        self._rates: dict[str, list[float]] = {"vllm": [], "torch": []}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen, name)

    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        if len(self._rates["torch"]) >= ROUNDS:
            answers: Sequence[Scores] = self._chosen.score(batch)
            return answers
        if not all(can_score(problem) for problem, _ in batch):
            return self._vllm.score(batch)
        tokens = sum(len(prompts) * problem.length(prompts.shape[1]) for problem, prompts in batch)
        scored = {}
        for engine in (self._vllm, self._vllm.copy):
            started = time.perf_counter()
            scored[engine.name] = list(engine.score(batch))
            self._rates[engine.name].append(tokens / (time.perf_counter() - started))
        if len(self._rates["torch"]) == ROUNDS:
            self._choose()
        return scored[self._chosen.name]

    def _choose(self) -> None:
        vllm, torch = max(self._rates["vllm"]), max(self._rates["torch"])
        if torch > vllm:
            self._chosen = self._vllm.copy
            self._vllm.stop_vllm()
        log.info(
            "Scoring with %s: vLLM did %s tokens/s, and torch %s.",
            self._chosen.name,
            f"{vllm:,.0f}",
            f"{torch:,.0f}",
        )
