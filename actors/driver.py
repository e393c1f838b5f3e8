"""Keeps a pool's replicas fed, and finds out which task is to blame when one of them dies."""

import math
import threading
from collections import deque
from dataclasses import replace

from actors.pool import LostReplica, Pool, ReplicaHandle
from sweeper.core.task import Task
from sweeper.execution.driver import Driver
from sweeper.execution.replica import StepReport
from sweeper.execution.stage import Stage

_QUEUED_CALLS = 2  # so that a replica never waits for the driver
_POLL_SECONDS = 0.1
_SUSPECT_GROUPS = 8
_LOSSES_IN_A_ROW = 30  # with no task finishing in between, the fault lies with no one pair


class RayDriver(Driver):
    """Deals tasks out among the replicas. Those of a dead one are tried again in isolation."""

    def __init__(self, stage: Stage, pool: Pool, stop: threading.Event) -> None:
        super().__init__(stage)
        self.pool, self._stop = pool, stop
        self._suspects: deque[list[Task]] = deque()
        self._isolated: ReplicaHandle | None = None
        self._losses_in_a_row = 0

    def step(self) -> None:
        self.pool.resize(self.stage.width)
        self._dispatch()
        for event in self.pool.collect(_POLL_SECONDS):
            if isinstance(event, StepReport):
                self.model_tokens += event.model_tokens
                if any(outcome.failure is None for outcome in event.outcomes):
                    self._losses_in_a_row = 0
                self._record(event.outcomes)
            elif not self._stop.is_set():  # the signal that stops the driver may end replicas too
                self._recover(event)

    def count_replicas(self) -> tuple[int, int, int]:
        return len(self.pool.ready), len(self.pool.waiting), self.pool.lost

    def _dispatch(self) -> None:
        ready = self.pool.ready
        if self._isolated not in ready or not (self._suspects or self._isolated.tasks):
            self._isolated = ready[0] if self._suspects and ready else None
        placed = len(self.pool.replicas) - len(self.pool.waiting)
        share = math.ceil(self.stage.width / max(1, placed))
        for replica in ready:
            while len(replica.calls) < _QUEUED_CALLS:
                if replica is self._isolated:  # it finishes what it has, then takes only suspects
                    tasks = self._suspects.popleft() if self._suspects and not replica.tasks else []
                else:
                    slots = min(replica.slots, self.stage.max_open or share, share)
                    tasks = self._take_tasks(max(0, slots - len(replica.tasks)))
                if not tasks and not replica.tasks:
                    break
                replica.send(tasks, self.stage.constraints, self.pool.count_threads(replica))

    def _recover(self, loss: LostReplica) -> None:
        tasks = loss.tasks
        self._losses_in_a_row += bool(tasks) and not loss.preempted
        if self._losses_in_a_row >= max(_LOSSES_IN_A_ROW, 2 * len(self.pool.replicas)):
            raise loss.failure.as_error("Replicas keep dying, whatever they are given")
        if loss.preempted:
            self._retries.extend(tasks)
        elif len(tasks) > 1:
            # Any of them may be to blame. Smaller and smaller groups find out which.
            size = max(1, len(tasks) // _SUSPECT_GROUPS)
            self._suspects.extend(
                tasks[start : start + size] for start in range(0, len(tasks), size)
            )
        elif tasks:
            blame = replace(loss.failure, message=f"it killed its replica: {loss.failure.message}")
            if self._count_failure(tasks[0], blame):
                self._suspects.append(tasks)
