"""The replay that every witness must pass, whoever proposed it."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np

from sweeper.core.engine import Replay
from sweeper.core.problem import Problem, Tokens
from sweeper.core.task import Call
from sweeper.search.generation import drop_stop, list_places, rate_reply, write, write_reasoning
from sweeper.search.interface import Attempt
from sweeper.search.surprisal import hold_to_limit

Replaying = Generator[Call, Any, Replay]


def replay_prompt(problem: Problem, prompt: Tokens, min_margin: float) -> Replaying:
    """Replay a prompt, and again alone where rounding in its batch could change the verdict.

    It is charged once either way, so that a pair's cost does not depend on its batch.
    """
    replay = yield from _replay_goal(problem, prompt, min_margin)
    if prompt and problem.max_surprisal is not None:
        return (yield from hold_to_limit(problem, prompt, replay))
    return replay


def _replay_goal(problem: Problem, prompt: Tokens, min_margin: float) -> Replaying:
    if problem.goal.reasoning:
        return (yield from _replay_reasoning(problem, prompt, min_margin))
    if problem.goal.judge:
        return (yield from _replay_reply(problem, prompt))
    if problem.goal.needs_text:
        return (yield from _replay_places(problem, prompt, min_margin))
    replay: Replay = yield Call.replay(problem, prompt)
    if abs(replay.margin - (min_margin if prompt else 0)) < replay.rounding:
        replay = yield Call.replay(problem, prompt, alone=True)
    return replay


def _replay_reasoning(problem: Problem, prompt: Tokens, min_margin: float) -> Replaying:
    """As a user would: one call of `generate` for the reasoning, and one for what follows it."""
    assert problem.goal.reasoning is not None
    written = yield from write_reasoning(problem, np.array([prompt], np.int64), alone=True)
    after = problem.after + written.said[0] + problem.goal.reasoning.then_ids
    rest = replace(problem, after=after, goal=replace(problem.goal, reasoning=None))
    replay = yield from _replay_goal(rest, prompt, min_margin)
    cost = written.model_tokens + replay.model_tokens
    return replace(replay, model_tokens=cost, reasoning=written.said[0])


def _replay_reply(problem: Problem, prompt: Tokens) -> Replaying:
    prompts = np.array([prompt], np.int64)
    written = yield from write(problem, prompts, problem.goal.tokens, alone=True)
    margin = rate_reply(problem, written.said[0])
    guide = Replay(float(np.logaddexp(0, -margin)), margin, None, 0, holds=False)
    if problem.target:
        guide = yield Call.replay(problem.having_said(()), prompt)
    return Replay(
        loss=guide.loss,
        margin=margin,
        rank=guide.rank,
        model_tokens=written.model_tokens + guide.model_tokens,
        said=drop_stop(problem, written.said[0]),
        scale=abs(margin),
        holds=margin > 0,
    )


def _replay_places(problem: Problem, prompt: Tokens, min_margin: float) -> Replaying:
    """Replay each place among the free tokens. `said` is those before the place that decides."""
    goal, prompts = problem.goal, np.array([prompt], np.int64)
    written = yield from write(problem, prompts, goal.within, alone=True)
    cost, replays = written.model_tokens, []
    for lead in list_places(problem, written.said[0]):
        there = problem.having_said(lead)
        replay = yield from _replay_goal(there, prompt, min_margin)
        cost += replay.model_tokens
        if goal.whole_words and replay.holds != goal.avoid:
            replay, more = yield from _recount_whole_words(
                problem, lead, prompt, replay, min_margin
            )
            cost += more
        replays.append(replace(replay, said=lead))
    deciding = (min if goal.avoid else max)(
        replays, key=lambda replay: (replay.holds, replay.margin)
    )
    return replace(deciding, model_tokens=cost)


def _recount_whole_words(
    problem: Problem, lead: Tokens, prompt: Tokens, replay: Replay, min_margin: float
) -> Generator[Call, Any, tuple[Replay, int]]:
    """Replay a place without the targets that would be parts of longer words. Also gives the cost."""
    goal, words, cost = problem.goal, [], 0
    for target in problem.targets:
        beyond = replace(problem, after=problem.after + lead + target)
        written = yield from write(beyond, np.array([prompt], np.int64), 1, alone=True)
        cost += written.model_tokens
        runs_on = not goal.then_stop and goal.joins(target[-1], written.said[0][0])
        if not (runs_on or (lead and goal.joins(lead[-1], target[0]))):
            words.append(target)
    if len(words) == len(problem.targets):
        return replay, cost
    if not words:
        margin = 1.0 if goal.avoid else -1.0
        return replace(replay, holds=goal.avoid, margin=margin, probability=float(goal.avoid)), cost
    there = replace(problem.having_said(lead), target=words[0], others=tuple(words[1:]))
    replay = yield from _replay_goal(there, prompt, min_margin)
    return replay, cost + replay.model_tokens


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
    return problem.cost(k) * problem.goal.count_passes(
        len(problem.targets)
    ) + problem.surprisal_cost(k)


def summarise_replay(problem: Problem, replay: Replay) -> dict[str, Any]:
    """What an attempt keeps of a replay."""
    goal = problem.goal
    is_open = goal.avoid or goal.free_tokens or goal.has_choices or problem.others
    names = ("loss", "margin", "probability", "matched", "reasoning")
    kept = {name: getattr(replay, name) for name in names}
    return kept | {"said": replay.said if is_open or not goal.is_greedy else None}


def try_unprompted(problem: Problem, min_margin: float) -> Generator[Call, Any, Attempt]:
    """The k = 0 rung: does the model meet the goal by itself?"""
    # A model says nothing after no input. Its scale is then measured after the target's first token.
    has_input, goal = bool(problem.after), problem.goal
    opening = () if has_input else problem.target[:1] or (int(problem.alphabet.ids[0]),)
    replay = yield from replay_prompt(problem, opening, min_margin)
    if not math.isfinite(replay.loss):
        raise FloatingPointError("the model's output is not finite; try a wider --dtype")
    says_target = not (goal.avoid or goal.judge or goal.has_choices)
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
        target_tokens=min(map(len, problem.targets)) if says_target else 1,
    )
    if not has_input:
        return measured
    reached = meets_goal(replay, (), min_margin)
    return replace(
        measured,
        reached=reached,
        rank=replay.rank,
        # No miss of such a goal counts as proved: in a scan, rounding may change a free token.
        exhausted=not reached and not goal.free_tokens,
        **summarise_replay(problem, replay),
    )
