"""A search on the driver as a workload: each round of its questions goes out to the replicas."""

from collections.abc import Callable, Hashable
from typing import Any

from sweeper.core.rules import Rules
from sweeper.search.questions import Question, Rounds
from sweeper.store.task_log import TaskLog
from sweeper.work.workload import TaskList


class RoundByRound:
    def __init__(
        self, rules: Rules, search: Rounds[None], log: TaskLog, total: int, done: Callable[[], int]
    ) -> None:
        """`done` counts up to `total`, which it reaches when the search ends."""
        self.rules, self.total, self.commit = rules, total, log.commit
        self._search, self._done, self.width = search, done, 1
        self._start(next(search, []))

    @property
    def remaining(self) -> int:
        return self.total - self._done()

    def finish(self, key: Hashable, value: Any) -> None:
        self._round.finish(key, value)
        if not self._round.remaining:
            try:
                questions = self._search.send([self._round.results[k] for k in self._keys])
            except StopIteration:
                questions = []
            self._start(questions)

    def _start(self, questions: list[Question]) -> None:
        self._round, self._keys = TaskList(self.rules, questions), [one.key for one in questions]
        self.take, self.fail = self._round.take, self._round.fail
        self.width = max(1, len(questions))
