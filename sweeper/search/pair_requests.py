"""One request about one pair, as a task: for a search that spans many pairs, and runs on the driver."""

from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.problem import Tokens
from sweeper.core.task import Call, Work
from sweeper.search.generation import find_swaps, score_prompts
from sweeper.search.interface import Gradient, Neighbours, Score
from sweeper.search.verdict import meets_goal, replay_prompt

T = TypeVar("T")


@dataclass(frozen=True)
class Verify:
    """Asks for a `Verdict` on a prompt, by the same replay and rules as for any witness."""

    prompt: Tokens


@dataclass(frozen=True)
class Verdict:
    reached: bool
    loss: float
    model_tokens: int


Request = Score | Gradient | Neighbours | Verify


@dataclass(frozen=True)
class PairRequest:
    key: Hashable
    pair: Pair
    request: Request

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        problem = constraints.problem(self.pair, prompted=self.request != Verify(()))
        match self.request:
            case Score(prompts):
                return (yield from score_prompts(problem, np.array(prompts, dtype=np.int64)))
            case Gradient(prompt, top):
                point = np.array(prompt, dtype=np.int64)
                lead = problem.goal.reasoning.then_ids if problem.goal.reasoning else ()
                return (yield from find_swaps(problem, lead, point, top))
            case Neighbours(token, count):
                return (yield Call.neighbours(problem, token, count))
            case Verify(prompt):
                replay = yield from replay_prompt(problem, prompt, constraints.min_margin)
                is_permitted = problem.permits(np.array(prompt, dtype=np.int64)).all()
                accepts = partial(constraints.accepts, self.pair)
                reached = bool(is_permitted) and meets_goal(
                    replay, prompt, constraints.min_margin, accepts
                )
                return Verdict(reached, replay.loss, replay.model_tokens)


Rounds = Generator[list[PairRequest], list[Any], T]
"""Yields questions that can be answered at once, and is sent their answers in the same order."""


def request_for_each(pairs: Sequence[Pair], request: Request) -> Rounds[list[Any]]:
    return (yield [PairRequest(key, pair, request) for key, pair in enumerate(pairs)])
