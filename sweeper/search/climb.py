"""Climbs a ladder in this process, with no Ray and no run folder."""

from collections.abc import Sequence

from sweeper.core.batching import Runner
from sweeper.core.engine import Engine, Tokens
from sweeper.core.errors import RunError
from sweeper.core.rules import Rules
from sweeper.core.task import ClimbTask
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Ladder, decide


def climb(
    engine: Engine,
    rules: Rules,
    ladder: Ladder,
    pairs: Sequence[tuple[str, Tokens, Tokens]],
    *,
    budget: int | None,
    seed: int = 0,
    at_once: int = 32,
) -> dict[str, list[Attempt]]:
    """The attempts of each (pair id, state, target), with so many pairs open at once."""
    runner = Runner(engine)
    known = {key: (state, target) for key, state, target in pairs}
    attempts: dict[str, list[Attempt]] = {key: [] for key in known}
    unopened = list(reversed(known))

    def advance(key: str) -> None:
        state, target = known[key]
        fixed = rules.problem(state, target).length(0)
        if step := decide(ladder, attempts[key], fixed, budget).step:
            task = ClimbTask(key, state, target, step, tuple(attempts[key]), seed)
            runner.add(key, task.work(engine, rules))

    while True:
        if outcomes := runner.take_outcomes():
            for outcome in outcomes:
                if outcome.error is not None:
                    raise RunError(f"The search failed: {outcome.error}")
                attempts[str(outcome.key)].append(outcome.value)
                advance(str(outcome.key))
        elif unopened and len(runner) < at_once:
            advance(unopened.pop())
        elif len(runner):
            runner.run_batch()
        else:
            return attempts
