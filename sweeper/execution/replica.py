"""One model on one group of GPUs, or on a slice of the cores.

Ray's workers look in the user's folder first, so all that they import lies in this package.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from logging.handlers import BufferingHandler

from sweeper.core.constraints import PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.runner import Runner
from sweeper.core.task import Outcome, Task

STEP_SECONDS = 1.0
# A search waits for much of its time, so many are needed to fill a batch. Hard pairs that open
# early also finish together, not one by one at the end.
_TOKENS_PER_SLOT = 16

Loader = Callable[[], tuple[Engine, str]]


def count_slots(engine: Engine, batch_tokens: int | None) -> int:
    """Count the searches that must be open at once to fill an engine's batches."""
    tokens = (batch_tokens or engine.batch_tokens) * engine.batches_in_flight
    return max(4, tokens // _TOKENS_PER_SLOT)


@dataclass(frozen=True)
class StepReport:
    outcomes: list[Outcome]
    model_tokens: int
    notes: list[tuple[int, str]]
    """What the library has logged here since the last report, with each line's level."""


class Replica:
    """The Ray actor that holds an engine, and runs the tasks that its driver sends."""

    def __init__(self, environment: Mapping[str, str], path: Sequence[str]) -> None:
        os.environ.update(environment)
        sys.path.extend(entry for entry in path if entry not in sys.path)
        self._log = BufferingHandler(capacity=1000)
        logging.getLogger("sweeper").addHandler(self._log)
        logging.getLogger("sweeper").setLevel(logging.INFO)

    def load(
        self, loader: Loader, batch_tokens: int | None, least_batch_tokens: int | None
    ) -> tuple[int, str]:
        """Load the engine. Returns how many searches it takes at a time, and which engine it is."""
        self._engine, description = loader()
        self._runner = Runner(self._engine, batch_tokens, least_batch_tokens)
        return count_slots(self._engine, batch_tokens), description

    def step(
        self, new_tasks: Sequence[Task], constraints: PromptConstraints | None, threads: int | None
    ) -> StepReport:
        """Work for about a second. Searches that are not finished stay open for the next call.

        `constraints` come with a stage's first tasks, and end what an earlier one left open.
        """
        if threads is not None and (torch := sys.modules.get("torch")):
            torch.set_num_threads(threads)
        if constraints is not None:
            self._constraints = constraints
            self._runner.clear()
        runner, deadline = self._runner, time.monotonic() + STEP_SECONDS
        before = runner.model_tokens
        for task in new_tasks:
            runner.add(task.key, task.work(self._engine, self._constraints))
        too_few = len(runner) // 2  # to fill batches: go back for more
        while len(runner) > too_few and time.monotonic() < deadline:
            runner.run_batch()
        notes = [(record.levelno, record.getMessage()) for record in self._log.buffer]
        self._log.flush()
        return StepReport(runner.take_outcomes(), runner.model_tokens - before, notes)
