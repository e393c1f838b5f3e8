"""The loop that keeps replicas fed. It owns each task until the workload has its result."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import replace

from actors.pool import Loss, Member, Pool
from sweeper.core.errors import Failure
from sweeper.core.task import Task
from sweeper.work.replica import Report
from sweeper.work.workload import Workload

TRIES = 3
_QUEUED_CALLS = 2  # so that a replica never waits for the driver
_POLL_SECONDS = 0.1
_SUSPECT_GROUPS = 8
_LOSSES_IN_A_ROW = 30  # with no task finishing in between, the fault lies with no one pair


class Driver:
    def __init__(self, workload: Workload, pool: Pool, most_slots: int | None = None) -> None:
        """`most_slots` limits a replica's open tasks where one alone fills its batches."""
        self.workload, self.pool = workload, pool
        self.model_tokens = self.failed = 0
        self._most_slots = most_slots or math.inf
        self._in_flight: dict[Hashable, Task] = {}
        self._again: deque[Task] = deque()
        self._suspects: deque[list[Task]] = deque()
        self._strikes: Counter[Hashable] = Counter()
        self._isolated: Member | None = None
        self._losses_in_a_row = 0

    def run(self, stop: threading.Event, commit_seconds: float, watch: Callable[[], None]) -> None:
        self.pool.start_afresh()
        commit_at = time.monotonic() + commit_seconds
        try:
            while self.workload.remaining and not stop.is_set():
                self.pool.resize(self.workload.width)
                self._dispatch()
                for event in self.pool.collect(_POLL_SECONDS):
                    if isinstance(event, Report):
                        self._take(event)
                    elif not stop.is_set():  # the signal that stops the driver may end replicas too
                        self._recover(event)
                if time.monotonic() >= commit_at:
                    self.workload.commit()
                    commit_at = time.monotonic() + commit_seconds
                watch()
        finally:
            self.workload.commit()

    def _dispatch(self) -> None:
        ready = self.pool.ready
        if self._isolated not in ready or not (self._suspects or self._isolated.tasks):
            self._isolated = ready[0] if self._suspects and ready else None
        placed = len(self.pool.members) - len(self.pool.waiting)
        share = math.ceil(self.workload.width / max(1, placed))
        for member in ready:
            while len(member.calls) < _QUEUED_CALLS:
                if member is self._isolated:  # it finishes what it has, then takes only suspects
                    tasks = self._suspects.popleft() if self._suspects and not member.tasks else []
                else:
                    room = min(member.slots, self._most_slots, share) - len(member.tasks)
                    tasks = self._next_tasks(max(0, int(room)))
                if not tasks and not member.tasks:
                    break
                member.send(tasks, self.workload.rules, self.pool.threads_for(member))

    def _next_tasks(self, count: int) -> list[Task]:
        tasks = [self._again.popleft() for _ in range(min(count, len(self._again)))]
        tasks += self.workload.take(count - len(tasks))
        self._in_flight.update((task.key, task) for task in tasks)
        return tasks

    def _take(self, report: Report) -> None:
        self.model_tokens += report.model_tokens
        for outcome in report.outcomes:
            task = self._in_flight.pop(outcome.key)
            if outcome.failure is None:
                self._losses_in_a_row = 0
                self._strikes.pop(outcome.key, None)
                self.workload.finish(outcome.key, outcome.value)
            elif self._has_tries_left(task, outcome.failure):
                self._again.append(task)

    def _recover(self, loss: Loss) -> None:
        tasks = loss.tasks
        self._losses_in_a_row += bool(tasks) and not loss.preempted
        if self._losses_in_a_row >= max(_LOSSES_IN_A_ROW, 2 * len(self.pool.members)):
            raise loss.failure.as_error("Replicas keep dying, whatever they are given")
        if loss.preempted:
            self._again.extend(tasks)
        elif len(tasks) > 1:
            # Any of them may be to blame. Smaller and smaller groups find out which.
            size = max(1, len(tasks) // _SUSPECT_GROUPS)
            self._suspects.extend(
                tasks[start : start + size] for start in range(0, len(tasks), size)
            )
        elif tasks:
            blame = replace(loss.failure, message=f"it killed its replica: {loss.failure.message}")
            if self._has_tries_left(tasks[0], blame):
                self._suspects.append(tasks)

    def _has_tries_left(self, task: Task, failure: Failure) -> bool:
        self._strikes[task.key] += 1
        if self._strikes[task.key] < TRIES:
            self._in_flight[task.key] = task
            return True
        del self._strikes[task.key]
        self._in_flight.pop(task.key, None)
        self.failed += 1
        self.workload.fail(task.key, failure)
        return False
