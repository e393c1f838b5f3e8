"""A stage is one phase of an experiment: it hands out tasks, and takes in their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

from sweeper.core.constraints import PromptConstraints
from sweeper.core.errors import Failure
from sweeper.core.task import Task


class Stage(ABC):
    """Work that an executor runs until nothing remains."""

    max_tries = 3
    """How often a task may fail before the stage is told."""

    def __init__(
        self, constraints: PromptConstraints, unit: str, total: int, max_open: int | None = None
    ) -> None:
        self.constraints = constraints
        self.unit = unit
        """What `total` and `remaining` count, as progress shows it, such as "pairs"."""
        self.total = self.remaining = total
        self.max_open = max_open
        """The most tasks that one replica may have open, where a single task fills its batches."""

    @property
    def width(self) -> int:
        """The most tasks that could be in flight now."""
        return self.remaining

    @abstractmethod
    def take(self, count: int) -> list[Task]:
        """Hand out up to `count` tasks that are not in flight."""

    @abstractmethod
    def finish(self, key: Hashable, value: Any) -> None:
        """Take in a task's result."""

    def fail(self, key: Hashable, failure: Failure) -> None:
        """Give up on a task that has had all its tries. By default, that ends the run."""
        retried = " each time that it was tried" if self.max_tries > 1 else ""
        raise failure.as_error(f"The search failed{retried}")

    def commit(self) -> None:  # noqa: B027
        """Store the results taken in since the last commit. By default, nothing is stored."""


class TaskList(Stage):
    """A fixed list of tasks, whose results are kept in memory."""

    def __init__(
        self,
        constraints: PromptConstraints,
        unit: str,
        tasks: Sequence[Task],
        max_open: int | None = None,
    ) -> None:
        super().__init__(constraints, unit, len(tasks), max_open)
        self.results: dict[Any, Any] = {}
        self._waiting = list(reversed(tasks))

    def take(self, count: int) -> list[Task]:
        return [self._waiting.pop() for _ in range(min(count, len(self._waiting)))]

    def finish(self, key: Hashable, value: Any) -> None:
        self.results[key] = value
        self.remaining -= 1


class RoundsStage(Stage):
    """A generator that yields rounds of tasks, and is sent each round's results in their order."""

    def __init__(
        self,
        constraints: PromptConstraints,
        unit: str,
        rounds: Generator[Sequence[Task], list[Any], Any],
        total: int = 1,
        count_done: Callable[[], int] = lambda: 0,
        commit: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(constraints, unit, total)
        self._rounds, self._count_done, self._commit = rounds, count_done, commit
        self.value: Any = None
        """What the generator has returned."""
        self._start_round(next(rounds, []))

    @property
    def width(self) -> int:
        return max(1, len(self._keys))

    def take(self, count: int) -> list[Task]:
        return self._round.take(count)

    def finish(self, key: Hashable, value: Any) -> None:
        self._round.finish(key, value)
        if not self._round.remaining:
            try:
                tasks = self._rounds.send([self._round.results[key] for key in self._keys])
            except StopIteration as finished:
                tasks, self.value = [], finished.value
            self._start_round(tasks)

    def commit(self) -> None:
        self._commit()

    def _start_round(self, tasks: Sequence[Task]) -> None:
        self._round = TaskList(self.constraints, self.unit, tasks)
        self._keys = [task.key for task in tasks]
        self.remaining = self.total - self._count_done() if tasks else 0
