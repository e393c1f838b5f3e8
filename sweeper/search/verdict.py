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
    # A model says nothing after no input. Its scale is then measured after the target's first token.
    has_input = bool(problem.after)
    replay = yield from replayed(problem, () if has_input else problem.target[:1])
    if not math.isfinite(replay.loss):
        raise FloatingPointError("the model's output is not finite; try a wider --dtype")
    measured = Attempt(
        method="base",
        k=0,
        reached=False,
        prompt=(),
        loss=math.inf,
        margin=-math.inf,
        model_tokens=replay.model_tokens,
        exhausted=True,
        scale=replay.scale,
        target_tokens=1 if problem.goal.avoid else min(map(len, problem.targets)),
    )
    if not has_input:
        return measured
    return replace(
        measured,
        reached=replay.margin > min_margin and accepts(()),
        rank=replay.rank,
        # Rounding may change a free token, and with it everything after.
        exhausted=replay.margin < -rounding and not problem.goal.within,
        **findings(problem, replay),
    )
