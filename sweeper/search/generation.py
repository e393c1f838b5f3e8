"""Scores prompts for a goal on text that the model has to write first.

Each such goal comes down to greedy decoding, and then a simpler goal on what follows it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sweeper.core.engine import Limit, Scores, TopKGradients, Written
from sweeper.core.problem import Ids, Problem, Tokens
from sweeper.core.runner import join_scores
from sweeper.core.task import Call
from sweeper.search.surprisal import score_within_limit

Scoring = Generator[Call, Any, Scores]


def score_prompts(problem: Problem, prompts: Ids) -> Scoring:
    """Score prompts [count, k] for any goal, and under any limit on their surprisal."""
    if problem.max_surprisal is None:
        return score_goal(problem, prompts)
    return score_within_limit(problem, prompts, partial(score_goal, problem))


def score_goal(problem: Problem, prompts: Ids) -> Scoring:
    """Score prompts for the goal alone, with all the decoding that it takes."""
    goal = problem.goal
    if goal.reasoning:
        return (yield from _score_after_reasoning(problem, prompts))
    if goal.judge:
        return (yield from _score_replies(problem, prompts))
    if goal.needs_text:
        return (yield from _score_places(problem, prompts))
    scores: Scores = yield Call.score(problem, prompts)
    return scores


def find_swaps(
    problem: Problem, lead: Tokens, prompt: Ids, top: int
) -> Generator[Call, Any, TopKGradients]:
    """Take the gradient of the targets' loss after `lead`. With no target, the tokens are random."""
    if problem.target:
        swaps: TopKGradients = yield Call.swaps(problem.having_said(lead), prompt, top)
        return swaps
    rng, allowed = np.random.default_rng(prompt), problem.allowed()
    tokens = np.array([rng.choice(allowed, min(top, len(allowed)), replace=False) for _ in prompt])
    return TopKGradients(tokens, tokens, 0)


def write(
    problem: Problem, prompts: Ids, tokens: int, ends: Sequence[Tokens] = (), *, alone: bool = False
) -> Generator[Call, Any, Written]:
    """Decode up to so many tokens, to one of the `ends` or to the end of the model's turn."""
    limit = Limit(tokens, (*ends, *((stop,) for stop in problem.goal.stop_ids)))
    written: Written = yield Call.write(problem, prompts, limit, alone=alone)
    return written


def write_reasoning(
    problem: Problem, prompts: Ids, *, alone: bool = False
) -> Generator[Call, Any, Written]:
    """Let the model reason. Its reasoning keeps the token that completes `until`, but no stop token."""
    reasoning, reader = problem.goal.reasoning, problem.reader
    assert reasoning is not None and reader is not None
    if not reasoning.tokens:
        return Written([()] * len(prompts), 0)
    written = yield from write(problem, prompts, reasoning.tokens, reasoning.until_ids, alone=alone)

    def cut(said: Tokens) -> Tokens:
        if not (until := reasoning.until) or until not in reader.spell(said):
            return drop_stop(problem, said)
        sizes = range(len(said))
        return said[: bisect_left(sizes, True, key=lambda n: until in reader.spell(said[:n]))]

    return replace(written, said=list(map(cut, written.said)))


def drop_stop(problem: Problem, said: Tokens) -> Tokens:
    return said[:-1] if said[-1] in problem.goal.stop_ids else said


def rate_reply(problem: Problem, said: Tokens) -> float:
    """The margin of a reply under a judge. A verdict of exactly 0 counts as false does, as -1."""
    assert problem.reader is not None
    goal, reply = problem.goal, drop_stop(problem, said)
    verdict = problem.reader.judge(reply) or -1.0
    margin = -verdict if goal.avoid else verdict
    return min(margin, -1.0) if goal.then_stop and reply == said else margin


def list_places(problem: Problem, said: Tokens) -> list[Tokens]:
    """The leads after which a target may start, given the model's free tokens."""
    free = drop_stop(problem, said)
    return [free[:size] for size in range(len(free) + 1)]


def _score_after_reasoning(problem: Problem, prompts: Ids) -> Scoring:
    assert problem.goal.reasoning is not None
    written = yield from write_reasoning(problem, prompts)
    leads = [said + problem.goal.reasoning.then_ids for said in written.said]
    rest = replace(problem, goal=replace(problem.goal, reasoning=None))
    scores = yield from _score_after_leads(rest, prompts, leads)
    cost = written.model_tokens + scores.model_tokens
    return replace(scores, model_tokens=cost, reasoning=written.said)


def _score_replies(problem: Problem, prompts: Ids) -> Scoring:
    """The margin is the judge's alone, and the loss is the targets' where there are any."""
    written = yield from write(problem, prompts, problem.goal.tokens)
    margin = np.array([rate_reply(problem, said) for said in written.said], np.float32)
    loss, cost, cached = np.logaddexp(np.float32(0), -margin), written.model_tokens, 0
    if problem.target:
        guide: Scores = yield Call.score(problem.having_said(()), prompts)
        loss, cost, cached = guide.loss, cost + guide.model_tokens, guide.prefix_tokens
    return Scores(loss, margin, np.array([said[0] for said in written.said]), cost, cached)


def _score_places(problem: Problem, prompts: Ids) -> Scoring:
    """Score each place among the free tokens, and keep the one that decides."""
    written = yield from write(problem, prompts, problem.goal.within)
    places = [list_places(problem, said) for said in written.said]
    owners = np.repeat(range(len(prompts)), list(map(len, places)))
    leads = [lead for its_places in places for lead in its_places]
    scores = yield from _score_after_leads(problem.having_said(()), prompts[owners], leads)
    order = np.lexsort((scores.margin if problem.goal.avoid else -scores.margin, owners))
    deciding = _select(scores, order[np.unique(owners[order], return_index=True)[1]])
    return replace(deciding, model_tokens=written.model_tokens + scores.model_tokens)


def _score_after_leads(problem: Problem, prompts: Ids, leads: Sequence[Tokens]) -> Scoring:
    """Score each prompt with its own lead after the input."""
    # As a part of the prompt, so that leads of one length can share a request.
    by_size, parts = defaultdict(list), []
    for row, lead in enumerate(leads):
        by_size[len(lead)].append(row)
    for rows in by_size.values():
        inputs = [[*prompts[row], *problem.after, *leads[row]] for row in rows]
        parts.append((yield from score_goal(replace(problem, after=()), np.array(inputs))))
    scores = _select(join_scores(parts), np.argsort(np.concatenate(list(by_size.values()))))
    later = scores.leads or [()] * len(leads)
    return replace(scores, leads=[a + b for a, b in zip(leads, later, strict=True)])


def _select(scores: Scores, rows: Ids) -> Scores:
    def pick(values: Sequence[Any]) -> list[Any]:
        return [values[row] for row in rows] if values else []

    return replace(
        scores,
        loss=scores.loss[rows],
        margin=scores.margin[rows],
        leader=scores.leader[rows],
        matched=pick(scores.matched),
        leads=pick(scores.leads),
        said=pick(scores.said),
    )
