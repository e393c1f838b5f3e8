"""The replay that every witness must pass, whoever proposed it."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np

from sweeper.core.batching import Call
from sweeper.core.engine import Replay, Scores
from sweeper.core.problem import Problem, Tokens
from sweeper.search.interface import Attempt


def replayed(problem: Problem, prompt: Tokens) -> Generator[Call, Any, Replay]:
    """With free tokens, the model decodes, and the place where it came closest is replayed too."""
    if not problem.goal.within:
        plain: Replay = yield Call.replay(problem, prompt)
        return plain
    decoded: Scores = yield Call.score(problem, np.array([prompt], dtype=np.int64))
    there: Replay = yield Call.replay(problem.having_said(decoded.leads[0]), prompt)
    return replace(
        there,
        margin=min(there.margin, float(decoded.margin[0])),
        model_tokens=there.model_tokens + decoded.model_tokens,
        said=decoded.said[0],
    )


def replay_cost(problem: Problem, k: int) -> int:
    return problem.cost(k) * (2 if problem.goal.within else 1)


def findings(problem: Problem, replay: Replay) -> dict[str, Any]:
    """What an attempt keeps of a replay."""
    goal = problem.goal
    is_settled = goal.is_greedy and not (goal.avoid or goal.within or problem.others)
    kept = {name: getattr(replay, name) for name in ("loss", "margin", "probability", "matched")}
    return kept | {"said": None if is_settled else replay.said}


def unprompted(
    problem: Problem, min_margin: float, rounding: float, accepts: Callable[[Tokens], bool]
) -> Generator[Call, Any, Attempt]:
    """The k = 0 rung: does the model meet the goal by itself?"""
    replay = yield from replayed(problem, ())
    if not math.isfinite(replay.loss):
        raise FloatingPointError("the model's output is not finite; try a wider --dtype")
    return Attempt(
        method="base",
        k=0,
        reached=replay.margin > min_margin and accepts(()),
        prompt=(),
        model_tokens=replay.model_tokens,
        rank=replay.rank,
        scale=replay.scale,
        # Rounding may change a free token, and with it everything after.
        exhausted=replay.margin < -rounding and not problem.goal.within,
        **findings(problem, replay),
    )
