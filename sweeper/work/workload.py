"""What a driver works through: it hands out tasks, takes in their results, and stores them."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from sweeper.core.errors import Failure
from sweeper.core.rules import Rules
from sweeper.core.task import Task


class Workload(Protocol):
    @property
    def rules(self) -> Rules:
        """They go to a replica with its first tasks."""

    @property
    def total(self) -> int:
        """The units of progress: pairs, or tasks."""

    @property
    def remaining(self) -> int: ...

    @property
    def width(self) -> int:
        """The most tasks that could be in flight now."""

    def take(self, count: int) -> list[Task]:
        """Up to so many tasks that are not in flight."""

    def finish(self, key: Hashable, value: Any) -> None: ...

    def fail(self, key: Hashable, failure: Failure) -> None:
        """The task has had all its tries."""

    def commit(self) -> None: ...


class TaskList:
    """A fixed list of tasks whose results are kept in memory. All of them must succeed."""

    def __init__(self, rules: Rules, tasks: Sequence[Task]) -> None:
        self.rules, self.total = rules, len(tasks)
        self.results: dict[Any, Any] = {}
        self._waiting = list(reversed(tasks))

    @property
    def remaining(self) -> int:
        return self.total - len(self.results)

    @property
    def width(self) -> int:
        return self.remaining

    def take(self, count: int) -> list[Task]:
        return [self._waiting.pop() for _ in range(min(count, len(self._waiting)))]

    def finish(self, key: Hashable, value: Any) -> None:
        self.results[key] = value

    def fail(self, key: Hashable, failure: Failure) -> None:
        raise failure.as_error("A task failed each time that it was tried")

    def commit(self) -> None:
        pass
