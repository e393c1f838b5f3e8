"""Algorithm 1's scan at k = 1, made once for all the targets of a state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine, Scores
from sweeper.core.problem import Floats, Ids
from sweeper.core.task import Call, Work, intercept_calls
from sweeper.search.climb import ClimbTask
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Ladder, ListedLadder, Rung, decide


def starts_with_a_scan(ladder: Ladder, constraints: PromptConstraints, budget: int | None) -> bool:
    """A whole one, whose passes are the same for every target of one token."""
    is_scan = isinstance(ladder, ListedLadder) and ladder.rungs[0] == Rung("greedy", 1)
    return (
        is_scan and budget is None and constraints.goal.is_plain and not constraints.max_surprisal
    )


@dataclass(frozen=True)
class SharedScanTask:
    """Its work returns each pair's new attempts. They pay equal parts of the scan."""

    key: str
    pairs: Mapping[str, Pair]
    """By their ids. They differ only in their targets, which are of one token."""
    earlier: Mapping[str, tuple[Attempt, ...]]
    """The pass with no prompt, or nothing."""
    ladder: Ladder
    seed: int

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        attempts_by_pair: dict[str, list[Attempt]] = {key: [] for key in self.pairs}

        def next_task(key: str) -> ClimbTask | None:
            pair, attempts = self.pairs[key], (*self.earlier[key], *attempts_by_pair[key])
            step = decide(self.ladder, attempts, constraints.fixed_tokens(pair), None).step
            return ClimbTask(key, pair, step, attempts, self.seed) if step else None

        for key in self.pairs:
            if not self.earlier[key] and (base := next_task(key)):
                attempts_by_pair[key].append((yield from base.work(engine, constraints)))
        if tasks := [task for key in self.pairs if (task := next_task(key))]:
            targets, tokens = tuple(task.pair.target[0] for task in tasks), constraints.alphabet.ids
            problem = replace(constraints.problem(tasks[0].pair), beside=targets)
            scan: Scores = yield Call.score(problem, tokens[:, None])
            assert scan.beside is not None
            each, rest = divmod(scan.model_tokens + scan.prefix_tokens, len(tasks))
            for number, task in enumerate(tasks):
                known = _Known(
                    tokens, scan.beside[:, :, number], scan.leader, each + (number < rest)
                )
                attempt = yield from intercept_calls(task.work(engine, constraints), known.serve)
                attempts_by_pair[task.key].append(
                    replace(attempt, price=scan.model_tokens // len(tokens))
                )
        return attempts_by_pair


@dataclass
class _Known:
    """Answers one pair's scores from the scan, and leaves its replay to the model."""

    tokens: Ids
    losses_and_margins: Floats
    leaders: Ids
    unpaid: int

    def serve(self, call: Call) -> Work:
        if call.method != "score":
            return (yield call)
        rows = np.searchsorted(self.tokens, call.item[1][:, 0])
        (loss, margin), cost, self.unpaid = self.losses_and_margins[rows].T, self.unpaid, 0
        return Scores(
            loss, margin, self.leaders[rows], cost, matched=(margin > 0).astype(int).tolist()
        )
