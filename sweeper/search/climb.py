"""Climbing: one rung as a task, and whole ladders in this process, with no Ray or run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.problem import Tokens
from sweeper.core.runner import Runner
from sweeper.core.task import Task, Work
from sweeper.search.bank import learn_bank
from sweeper.search.evaluator import Evaluator
from sweeper.search.interface import Attempt, Context
from sweeper.search.ladders import Ladder, Step, decide, uses_bank
from sweeper.search.methods.registry import JUDGED_AT_THE_END, find_method
from sweeper.search.screening import Screen
from sweeper.search.verdict import try_unprompted

SEARCH_VERSION = 8
"""Raise it with any change to a search, a ladder or the evaluator that can change a pair's result."""


@dataclass(frozen=True, slots=True)
class ClimbTask:
    """One rung of one pair. Its work returns an `Attempt`."""

    key: str
    """The pair's id, in hexadecimal."""
    pair: Pair
    step: Step
    earlier: tuple[Attempt, ...]
    seed: int
    known: frozenset[Tokens] = frozenset()
    """Witnesses that it must not find again."""

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        def accepts(prompt: Tokens) -> bool:
            return prompt not in self.known and constraints.accepts(self.pair, prompt)

        step = self.step
        problem = constraints.problem(self.pair, prompted=step.method != "base")
        if step.method == "base":
            attempt = yield from try_unprompted(problem, constraints.min_margin)
            return replace(attempt, engine=engine.name, search_version=SEARCH_VERSION)

        def permitted(tokens: Tokens) -> Tokens:
            if problem.permits_all(tokens):
                return tuple(tokens)
            ids = np.array(tokens, dtype=np.int64)
            return tuple(ids[problem.permits(ids)].tolist())

        context = Context(
            k=step.k,
            before=problem.before,
            after=problem.after,
            target=problem.target,
            allowed=problem.allowed(),
            rng=np.random.default_rng([self.seed, int(self.key, 16), len(self.earlier)]),
            warm_start=step.warm_start,
            earlier=self.earlier,
            separators=permitted(constraints.separators),
            spellings=permitted(constraints.spellings.get(next(iter(problem.target), -1), ())),
            goal=problem.goal,
            others=problem.others,
            has_state=bool(self.pair.state),
        )
        evaluator = Evaluator(
            engine=engine,
            problem=problem,
            last_token=int(constraints.vocabulary[-1]),
            method=step.method,
            k=step.k,
            rung=step.rung,
            search_version=SEARCH_VERSION,
            allowance=step.allowance,
            stopping_rule=step.stopping_rule,
            min_margin=constraints.min_margin,
            accepts=accepts if constraints.judges_text or self.known else None,
            first_hit=step.method not in JUDGED_AT_THE_END,
            pays_for_prefix=not any(a.k and a.model_tokens for a in self.earlier),
            screen=Screen.resume(problem, self.earlier, step.k),
        )
        if not len(context.allowed):
            raise ValueError("the bans leave no token for this pair's prompt")
        search = find_method(step.method, step.search_path)
        return (yield from evaluator.run(search(context, **step.params)))


def add_bank(engine: Engine, constraints: PromptConstraints) -> PromptConstraints:
    """Learn the token bank in this process."""
    runner, rounds = Runner(engine), learn_bank(constraints)

    def finish(task: Task) -> Any:
        runner.add(task.key, task.work(engine, constraints))
        while not (outcomes := runner.take_outcomes()):
            runner.run_batch()
        if failure := outcomes[0].failure:
            raise failure.as_error("Learning the token bank failed")
        return outcomes[0].value

    tasks: Sequence[Task] = next(rounds)
    while True:
        try:
            tasks = rounds.send(list(map(finish, tasks)))
        except StopIteration as finished:
            return constraints.with_bank(finished.value)


def climb(
    engine: Engine,
    constraints: PromptConstraints,
    ladder: Ladder,
    pairs: Mapping[str, Pair],
    *,
    budget: int | None,
    seed: int = 0,
    at_once: int = 32,
    batch_tokens: int | None = None,
    least_batch_tokens: int | None = None,
) -> dict[str, list[Attempt]]:
    """The attempts of each pair, by its id, with so many pairs open at once."""
    if uses_bank(ladder, budget) and constraints.alphabet.bank is None:
        constraints = add_bank(engine, constraints)
    runner = Runner(engine, batch_tokens, least_batch_tokens)
    attempts: dict[str, list[Attempt]] = {key: [] for key in pairs}
    unopened = list(pairs)[::-1]
    fixed = {key: constraints.fixed_tokens(pair) for key, pair in pairs.items()}

    def advance(key: str) -> None:
        if step := decide(ladder, attempts[key], fixed[key], budget).step:
            task = ClimbTask(key, pairs[key], step, tuple(attempts[key]), seed)
            runner.add(key, task.work(engine, constraints))

    while True:
        if outcomes := runner.take_outcomes():
            for outcome in outcomes:
                if outcome.failure is not None:
                    raise outcome.failure.as_error("The search failed")
                attempts[str(outcome.key)].append(outcome.value)
                advance(str(outcome.key))
        elif unopened and len(runner) < at_once:
            advance(unopened.pop())
        elif len(runner):
            runner.run_batch()
        else:
            return attempts
