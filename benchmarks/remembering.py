"""An engine that lets many variants of a search share their passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeper.core.engine import Engine, Replay, Scores, TopKGradients
from sweeper.core.problem import Ids, Problem, Tokens


class Remembering:
    """Computes each answer once, and charges it every time. Problems must have no `before`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: dict[tuple[Any, ...], Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> list[Scores]:
        keys = [[_key("score", problem, row) for row in prompts] for problem, prompts in batch]
        new = [[i for i, key in enumerate(row_keys) if key not in self._known] for row_keys in keys]
        asked = [request for request, rows in enumerate(new) if rows]
        requests = [(batch[i][0], batch[i][1][new[i]]) for i in asked]
        for i, scores in zip(asked, self._engine.score(requests) if asked else [], strict=True):
            answers = zip(scores.loss, scores.margin, scores.leader, strict=True)
            self._known.update(zip((keys[i][row] for row in new[i]), answers, strict=True))
        results = []
        for row_keys, (problem, prompts) in zip(keys, batch, strict=True):
            loss, margin, leader = map(np.array, zip(*map(self._known.get, row_keys), strict=True))
            cost = len(prompts) * problem.length(prompts.shape[1])
            results.append(Scores(loss, margin, leader, cost))
        return results

    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> list[TopKGradients]:
        return self._recall("swaps", batch)

    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> list[Replay]:
        return self._recall("replay", batch)

    def _recall(self, method: str, batch: Sequence[tuple[Any, ...]]) -> list[Any]:
        keys = [_key(method, *item) for item in batch]
        new = {key: item for key, item in zip(keys, batch, strict=True) if key not in self._known}
        if new:
            answers = getattr(self._engine, method)(list(new.values()))
            self._known.update(zip(new, answers, strict=True))
        return [self._known[key] for key in keys]


def _key(method: str, problem: Problem, prompt: Ids | Tokens, *rest: int) -> tuple[Any, ...]:
    return method, problem.after, problem.target, tuple(map(int, prompt)), *rest
