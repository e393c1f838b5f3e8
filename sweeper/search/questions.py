"""One request about one pair, as a task: for a search that spans many pairs, and runs on the driver."""

from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from sweeper.core.batching import Call, Work
from sweeper.core.engine import Engine
from sweeper.core.problem import Tokens
from sweeper.core.rules import Pair, Rules
from sweeper.search.interface import Gradient, Neighbours, Score
from sweeper.search.verdict import meets_goal, replayed

T = TypeVar("T")


@dataclass(frozen=True)
class Judge:
    """Asks for a `Verdict` on a prompt, by the same replay and rules as for any witness."""

    prompt: Tokens


@dataclass(frozen=True)
class Verdict:
    reached: bool
    loss: float
    model_tokens: int


Request = Score | Gradient | Neighbours | Judge


@dataclass(frozen=True)
class Question:
    key: Hashable
    pair: Pair
    request: Request

    def work(self, engine: Engine, rules: Rules) -> Work:
        problem = rules.problem(self.pair, prompted=self.request != Judge(()))
        match self.request:
            case Score(prompts):
                return (yield Call.score(problem, np.array(prompts, dtype=np.int64)))
            case Gradient(prompt, top):
                point = np.array(prompt, dtype=np.int64)
                return (yield Call.swaps(problem.having_said(()), point, top))
            case Neighbours(token, count):
                return engine.neighbours(problem, token, count)
            case Judge(prompt):
                replay = yield from replayed(problem, prompt, rules.min_margin)
                is_permitted = problem.permits(np.array(prompt, dtype=np.int64)).all()
                accepts = partial(rules.accepts, self.pair)
                reached = bool(is_permitted) and meets_goal(
                    replay, prompt, rules.min_margin, accepts
                )
                return Verdict(reached, replay.loss, replay.model_tokens)


Rounds = Generator[list[Question], list[Any], T]
"""Yields questions that can be answered at once, and is sent their answers in the same order."""


def ask(pairs: Sequence[Pair], request: Request) -> Rounds[list[Any]]:
    return (yield [Question(key, pair, request) for key, pair in enumerate(pairs)])
