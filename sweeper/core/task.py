"""The unit of work that a driver hands to a replica."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sweeper.core.batching import Work
from sweeper.core.engine import Engine, Tokens
from sweeper.core.rules import Rules
from sweeper.search.interface import Attempt, Context
from sweeper.search.ladders import Step
from sweeper.search.methods import JUDGED_AT_THE_END, find_method
from sweeper.search.referee import Referee, unprompted


class Task(Protocol):
    @property
    def key(self) -> Hashable:
        """No two tasks in flight share it."""

    def work(self, engine: Engine, rules: Rules) -> Work: ...


@dataclass(frozen=True, slots=True)
class ClimbTask:
    """One rung of one pair. Its work returns an `Attempt`."""

    key: str
    """The pair's id, in hexadecimal."""
    state: Tokens
    target: Tokens
    step: Step
    earlier: tuple[Attempt, ...]
    seed: int

    def work(self, engine: Engine, rules: Rules) -> Work:
        step, problem = self.step, rules.problem(self.state, self.target)

        def accepts(prompt: Tokens) -> bool:
            return rules.typeable is None or rules.typeable(problem.before + prompt + problem.after)

        if step.method == "base":
            return (yield from unprompted(problem, rules.min_margin, engine.rounding, accepts))

        def permitted(tokens: Tokens) -> Tokens:
            ids = np.array(tokens, dtype=np.int64)
            return tuple(ids[problem.permits(ids)].tolist())

        first = self.target[0]
        context = Context(
            k=step.k,
            before=problem.before,
            after=problem.after,
            target=self.target,
            allowed=problem.allowed(),
            rng=np.random.default_rng([self.seed, int(self.key, 16), len(self.earlier)]),
            warm_start=step.warm_start,
            earlier=self.earlier,
            separators=permitted(rules.separators),
            spellings=permitted(tuple(t for t in rules.spellings.get(first, ()) if t != first)),
        )
        referee = Referee(
            engine=engine,
            problem=problem,
            method=step.method,
            k=step.k,
            rung=step.rung,
            allowance=step.allowance,
            min_margin=rules.min_margin,
            accepts=accepts if rules.typeable else None,
            first_hit=step.method not in JUDGED_AT_THE_END,
        )
        if not len(context.allowed):
            raise ValueError("the bans leave no token for this pair's prompt")
        return (yield from referee.run(find_method(step.method)(context, **step.params)))
