"""The replay that every witness must pass, whoever proposed it."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from sweeper.core.engine import Replay
from sweeper.core.problem import Problem, Tokens
from sweeper.core.task import Call
from sweeper.search.interface import Attempt


def replay_prompt(
    problem: Problem, prompt: Tokens, min_margin: float
) -> Generator[Call, Any, Replay]:
    """Replay a prompt, and again alone where rounding in its batch could change the verdict.

    It is charged once either way, so that a pair's cost does not depend on its batch.
    """
    replay: Replay = yield Call.replay(problem, prompt)
    if abs(replay.margin - (min_margin if prompt else 0)) < replay.rounding:
        replay = yield Call.replay(problem, prompt, alone=True)
    return replay


def meets_goal(
    replay: Replay,
    prompt: Tokens,
    min_margin: float,
    accepts: Callable[[Tokens], bool] | None = None,
) -> bool:
    """Whether a prompt is a witness, given what `replay_prompt` returned for it.

    With no prompt, only what `generate` does counts: the margin and the text rules are for prompts.
    """
    if not prompt:
        return replay.holds
    return replay.margin > min_margin and (accepts is None or accepts(prompt))


def replay_cost(problem: Problem, k: int) -> int:
    return problem.cost(k) * (2 if problem.goal.within else 1)


def summarise_replay(problem: Problem, replay: Replay) -> dict[str, Any]:
    """What an attempt keeps of a replay."""
    goal = problem.goal
    is_settled = goal.is_greedy and not (goal.avoid or goal.within or problem.others)
    kept = {name: getattr(replay, name) for name in ("loss", "margin", "probability", "matched")}
    return kept | {"said": None if is_settled else replay.said}


def try_unprompted(problem: Problem, min_margin: float) -> Generator[Call, Any, Attempt]:
    """The k = 0 rung: does the model meet the goal by itself?"""
    # A model says nothing after no input. Its scale is then measured after the target's first token.
    has_input = bool(problem.after)
    replay = yield from replay_prompt(problem, () if has_input else problem.target[:1], min_margin)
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
    reached = meets_goal(replay, (), min_margin)
    return replace(
        measured,
        reached=reached,
        rank=replay.rank,
        # No miss of such a goal counts as proved: in a scan, rounding may change a free token.
        exhausted=not reached and not problem.goal.within,
        **summarise_replay(problem, replay),
    )
