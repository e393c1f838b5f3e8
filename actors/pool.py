"""The replicas that a driver has or is waiting for. It replaces lost ones and releases idle ones."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import cloudpickle, exceptions

from actors import autoscaler, logs
from actors.cluster import WorkerEnv, read_log_tail
from sweeper.config.job import Runtime
from sweeper.core.constraints import PromptConstraints
from sweeper.core.errors import Failure, InputError, RunError, first_line
from sweeper.core.task import Task
from sweeper.execution.replica import Loader, Replica, StepReport

log = logging.getLogger(__name__)

_LOADING_TRIES = 3
_REMINDER_SECONDS = 30
_FAILED_NODES = 3
_PAUSE_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class PoolSpec:
    """How many replicas a pool may have, what each reserves, and what it loads."""

    replicas: int
    cpus: int
    gpus: int
    loader: Loader
    worker_env: WorkerEnv
    shares_cores: bool = False
    """The replicas compute on one machine's cores, so those with work may use the idle ones'."""


@dataclass(eq=False)
class ReplicaHandle:
    """The driver's view of one replica: its actor, its open calls and its tasks."""

    actor: Any
    calls: deque[Any]
    since: float
    """When it was asked for, last answered, or last got work after having none."""
    node: str | None = None
    worker: str | None = None
    slots: int = 0
    """0 until its model is loaded."""
    tasks: dict[Hashable, Task] = field(default_factory=dict)
    constraints: PromptConstraints | None = None
    """Those that it has been sent. They are too large to go with every task."""

    def send(self, tasks: list[Task], constraints: PromptConstraints, threads: int | None) -> None:
        if not self.calls:
            self.since = time.monotonic()
        self.tasks.update((task.key, task) for task in tasks)
        new_constraints = None if constraints is self.constraints else constraints
        self.calls.append(self.actor.step.remote(tasks, new_constraints, threads))
        self.constraints = constraints


@dataclass(frozen=True)
class LostReplica:
    """The news that a replica has died, with the tasks that it held."""

    tasks: list[Task]
    failure: Failure
    preempted: bool
    """The node went away, which says nothing against the tasks."""


class Pool:
    """Starts replicas, collects their answers, and holds them to their deadlines."""

    def __init__(self, spec: PoolSpec, runtime: Runtime) -> None:
        self.replicas: list[ReplicaHandle] = []
        self.lost = 0
        self._spec, self._runtime = spec, runtime
        self._actors = ray.remote(Replica).options(
            num_cpus=spec.cpus,
            num_gpus=spec.gpus,
            label_selector=autoscaler.make_selector(spec.gpus),
            max_restarts=0,
            enable_task_events=False,  # the head would keep a record of every call
        )
        self._descriptions: set[str] = set()
        self._failed_loads, self._wanted, self._ask_at = 0, 1, 0.0
        self._launches, self._paused_until = autoscaler.LaunchWatch(), 0.0
        self._all_wanted_at = 0.0  # a lull of a moment must not give back a node that is on its way
        self._remind_at = (
            time.monotonic() + min(_REMINDER_SECONDS, runtime.replica_wait_seconds) / 3
        )

    @property
    def ready(self) -> list[ReplicaHandle]:
        return [replica for replica in self.replicas if replica.slots]

    @property
    def waiting(self) -> list[ReplicaHandle]:
        return [replica for replica in self.replicas if replica.node is None]

    def count_threads(self, replica: ReplicaHandle) -> int | None:
        spec = self._spec
        if not spec.shares_cores:
            return None
        busy = sum(
            other is replica or bool(other.tasks) or not other.slots for other in self.replicas
        )
        return spec.replicas * spec.cpus // busy

    def resize(self, useful: int) -> None:
        wanted, now = min(self._spec.replicas, useful), time.monotonic()
        if now < self._paused_until:
            wanted = min(wanted, max(1, len(self.replicas) - len(self.waiting)))
        self._wanted = max(1, wanted)
        while len(self.replicas) < wanted and now >= self._ask_at:
            worker_env = self._spec.worker_env
            actor = self._actors.remote(worker_env.environment, worker_env.path)
            self.replicas.append(
                ReplicaHandle(actor, deque([actor.__ray_call__.remote(_make_first_call())]), now)
            )
        if len(self.replicas) <= wanted:
            self._all_wanted_at = now
        elif self._all_wanted_at < (rested := now - self._runtime.idle_seconds):
            idle = [
                replica for replica in self.ready if not replica.tasks and replica.since < rested
            ]
            for replica in (self.waiting + idle)[: len(self.replicas) - wanted]:
                self._release(replica)

    def collect(self, timeout: float) -> Iterator[StepReport | LostReplica]:
        """Wait for the first answer, then take all that are ready."""
        heads = {replica.calls[0]: replica for replica in self.replicas if replica.calls}
        if not heads:
            time.sleep(timeout)
        elif ray.wait(list(heads), timeout=timeout)[0]:
            for call in ray.wait(list(heads), num_returns=len(heads), timeout=0)[0]:
                yield from self._receive(heads.pop(call))
        yield from self._enforce_deadlines(list(heads.values()))

    def reset(self) -> None:
        """Forget the last stage, finished or not, and keep the replicas for the next."""
        self.lost = 0
        for replica in self.waiting:  # nobody was waiting for them meanwhile
            replica.since = time.monotonic()
        for replica in self.ready:
            replica.calls.clear()
            replica.tasks, replica.constraints = {}, None

    def close(self) -> None:
        for replica in list(self.replicas):
            self._release(replica)

    def _receive(self, replica: ReplicaHandle) -> Iterator[StepReport | LostReplica]:
        try:
            answer = ray.get(replica.calls.popleft())
        except exceptions.RayError as error:
            yield self._lose(
                replica, _describe_loss(error), self._was_preempted(replica, error), error
            )
            return
        replica.since = time.monotonic()
        if replica.node is None:
            replica.node, replica.worker = answer
            sizes = (self._runtime.batch_tokens, self._runtime.least_batch_tokens)
            replica.calls.append(replica.actor.load.remote(self._spec.loader, *sizes))
        elif not replica.slots:
            replica.slots, description = answer
            self._failed_loads = 0
            if description not in self._descriptions:
                log.info("Engine: %s.", description)
                self._descriptions.add(description)
        else:
            for outcome in answer.outcomes:
                del replica.tasks[outcome.key]
            for level, note in answer.notes:
                log.log(level, "%s", note)
            yield answer

    def _lose(
        self, replica: ReplicaHandle, why: str, preempted: bool, error: Exception | None = None
    ) -> LostReplica:
        self._release(replica)
        self.lost += 1
        # What a crashed process printed would go with a private Ray's folder.
        raised = isinstance(error, exceptions.RayTaskError)
        details = str(error) if raised else read_log_tail(f"worker-{replica.worker}-*.err", 4000)
        failure = Failure(
            why, re.sub("\x1b\\[[0-9;]*m|(?m:^:\\w+:.*\n)", "", details).strip() or None
        )
        if not replica.slots and not preempted:
            self._note_failed_load(failure, error)
        log.warning("Lost a replica%s: %s", " with its node" if preempted else "", why)
        return LostReplica(list(replica.tasks.values()), failure, preempted)

    def _note_failed_load(self, failure: Failure, error: Exception | None) -> None:
        """Count a failure to load the model, and end the run if it is final."""
        # An error is final if the model has never loaded. After that, it may be one node's.
        never_loaded = not self._descriptions
        if never_loaded and isinstance(getattr(error, "cause", None), InputError):
            raise InputError(failure.message.partition(": ")[2])
        self._failed_loads += 1
        rounds = self._failed_loads / self._wanted
        at_once = never_loaded and isinstance(error, exceptions.RayTaskError)
        if at_once or (rounds >= _LOADING_TRIES and not self.ready):
            raise failure.as_error("A replica could not load the model")
        if not never_loaded:
            self._ask_at = time.monotonic() + min(60, 2 ** min(rounds, 6) - 1)

    @staticmethod
    def _was_preempted(replica: ReplicaHandle, error: Exception) -> bool:
        if isinstance(error, exceptions.ActorUnavailableError) or getattr(
            error, "preempted", False
        ):
            return True
        return any(node["NodeID"] == replica.node and not node["Alive"] for node in ray.nodes())

    def _enforce_deadlines(self, silent: list[ReplicaHandle]) -> Iterator[LostReplica]:
        now, runtime = time.monotonic(), self._runtime
        for replica in silent:
            key = "hang_seconds" if replica.slots else "load_seconds"
            if replica.node is not None and now - replica.since > (limit := getattr(runtime, key)):
                why = f"it was silent for {limit:g} s (runtime.{key})"
                yield self._lose(replica, why, preempted=False)
        if not (waiting := self.waiting):
            return
        self._stop_paying_for_broken_nodes(now)
        shape = f"{self._spec.cpus} CPU(s) and {self._spec.gpus} GPU(s)"
        if len(waiting) < len(self.replicas):  # while others work, the deadline does not run
            for replica in waiting:
                replica.since = now
            ending = "the others go on"
        elif (left := runtime.replica_wait_seconds - (now - waiting[0].since)) > 0:
            ending = f"giving up in {left:.0f} s"
        else:
            raise RunError(
                f"No node offered {shape} within {runtime.replica_wait_seconds:g} s "
                "(runtime.replica_wait_seconds). Check the cluster's node types and quotas."
                + autoscaler.explain_wait()
            )
        if now > self._remind_at:
            log.info(
                "%d replica(s) are waiting for a node with %s; %s.%s",
                *(len(waiting), shape, ending, autoscaler.explain_wait()),
            )
            self._remind_at = now + _REMINDER_SECONDS

    def _stop_paying_for_broken_nodes(self, now: float) -> None:
        if (failed := self._launches.count_failures_in_a_row()) < max(
            _FAILED_NODES, len(self.waiting)
        ):
            return
        problem = (
            f"{failed} nodes in a row were launched and never joined the cluster. "
            "The head's monitor.log says where their set-up failed."
        )
        if len(self.waiting) == len(self.replicas):
            raise RunError(problem)
        log.warning("%s No more are asked for in the next hour.", problem)
        self._launches, self._paused_until = autoscaler.LaunchWatch(), now + _PAUSE_SECONDS

    def _release(self, replica: ReplicaHandle) -> None:
        self.replicas.remove(replica)
        ray.kill(replica.actor)


def _make_first_call() -> Callable[[Any], tuple[str, str]]:
    """Make the function with which a new replica sets up its logs, and tells its node and worker."""
    # Both functions travel by value, so a worker need not import this package.
    cloudpickle.register_pickle_by_value(logs)
    set_up_logs = logs.set_up_replica

    def arrive(_: Any) -> tuple[str, str]:
        set_up_logs()
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_worker_id()

    return arrive


def _describe_loss(error: Exception) -> str:
    if isinstance(error, exceptions.RayTaskError):
        return f"{type(error.cause).__name__}: {' '.join(str(error.cause).split())[:1000]}"
    if isinstance(error, exceptions.OutOfMemoryError):
        return "Ray's memory monitor killed it"
    detail = next((line for line in str(error).splitlines()[1:] if line[:1].isalpha()), None)
    return (detail or first_line(error))[:300]
