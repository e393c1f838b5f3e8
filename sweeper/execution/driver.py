"""Keeps track of a stage's tasks while they run, and gives those that fail another try."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Hashable, Iterable

from sweeper.core.errors import Failure
from sweeper.core.task import Outcome, Task
from sweeper.execution.stage import Stage


class Driver(ABC):
    """Owns each task until its stage has the result. Each executor's subclass runs the tasks."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.model_tokens = self.failed = 0
        self._in_flight: dict[Hashable, Task] = {}
        self._retries: deque[Task] = deque()
        self._failures: Counter[Hashable] = Counter()

    @abstractmethod
    def step(self) -> None:
        """Hand out tasks, let the model work briefly, and record what has finished."""

    @abstractmethod
    def count_replicas(self) -> tuple[int, int, int]:
        """Count the replicas that are ready, that wait for a node, and that were lost."""

    def _take_tasks(self, count: int) -> list[Task]:
        tasks = [self._retries.popleft() for _ in range(min(count, len(self._retries)))]
        tasks += self.stage.take(count - len(tasks))
        self._in_flight.update((task.key, task) for task in tasks)
        return tasks

    def _record(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            task = self._in_flight[outcome.key]
            if outcome.failure is None:
                del self._in_flight[task.key]
                self._failures.pop(task.key, None)
                self.stage.finish(task.key, outcome.value)
            elif self._count_failure(task, outcome.failure):
                self._retries.append(task)

    def _count_failure(self, task: Task, failure: Failure) -> bool:
        """Return whether the task has a try left. If it has none, its stage is told."""
        self._failures[task.key] += 1
        if self._failures[task.key] < self.stage.max_tries:
            return True
        del self._failures[task.key], self._in_flight[task.key]
        self.failed += 1
        self.stage.fail(task.key, failure)
        return False
