"""The replicas that a driver has or is waiting for. It replaces lost ones and releases idle ones."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import exceptions

from actors import autoscaler
from actors.cluster import Inheritance, log_tail
from sweeper.core.errors import Failure, InputError, RunError, first_line
from sweeper.core.rules import Rules
from sweeper.core.task import Task
from sweeper.job.config import Runtime
from sweeper.work.replica import Loader, Replica, Report

log = logging.getLogger(__name__)

_LOADING_TRIES = 3
_REMINDER_SECONDS = 30
_FAILED_NODES = 3
_PAUSE_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    replicas: int
    cpus: int
    gpus: int
    loader: Loader
    inheritance: Inheritance
    shares_cores: bool = False
    """The replicas compute on one machine's cores, so those with work may use the idle ones'."""


@dataclass(eq=False)
class Member:
    actor: Any
    calls: deque[Any]
    since: float
    """When it was asked for, last answered, or last got work after having none."""
    node: str | None = None
    worker: str | None = None
    slots: int = 0
    """0 until its model is loaded."""
    tasks: dict[Hashable, Task] = field(default_factory=dict)
    rules: Rules | None = None
    """Those that it has been sent. They are too large to go with every task."""

    def send(self, tasks: list[Task], rules: Rules, threads: int | None) -> None:
        if not self.calls:
            self.since = time.monotonic()
        self.tasks.update((task.key, task) for task in tasks)
        new_rules = None if rules is self.rules else rules
        self.calls.append(self.actor.step.remote(tasks, new_rules, threads))
        self.rules = rules


@dataclass(frozen=True)
class Loss:
    tasks: list[Task]
    failure: Failure
    preempted: bool
    """The node went away, which says nothing against the tasks."""


class Pool:
    def __init__(self, blueprint: Blueprint, runtime: Runtime) -> None:
        self.members: list[Member] = []
        self.lost = 0
        self._blueprint, self._runtime = blueprint, runtime
        self._actors = ray.remote(Replica).options(
            num_cpus=blueprint.cpus,
            num_gpus=blueprint.gpus,
            label_selector=autoscaler.selector(blueprint.gpus),
            max_restarts=0,
            enable_task_events=False,  # the head would keep a record of every call
        )
        self._descriptions: set[str] = set()
        self._failed_loads, self._wanted, self._ask_at = 0, 1, 0.0
        self._launches, self._paused_until = autoscaler.Launches(), 0.0
        self._all_wanted_at = 0.0  # a lull of a moment must not give back a node that is on its way
        self._remind_at = (
            time.monotonic() + min(_REMINDER_SECONDS, runtime.replica_wait_seconds) / 3
        )

    @property
    def ready(self) -> list[Member]:
        return [member for member in self.members if member.slots]

    @property
    def waiting(self) -> list[Member]:
        return [member for member in self.members if member.node is None]

    def threads_for(self, member: Member) -> int | None:
        blueprint = self._blueprint
        if not blueprint.shares_cores:
            return None
        busy = sum(one is member or bool(one.tasks) or not one.slots for one in self.members)
        return blueprint.replicas * blueprint.cpus // busy

    def resize(self, useful: int) -> None:
        wanted, now = min(self._blueprint.replicas, useful), time.monotonic()
        if now < self._paused_until:
            wanted = min(wanted, max(1, len(self.members) - len(self.waiting)))
        self._wanted = max(1, wanted)
        while len(self.members) < wanted and now >= self._ask_at:
            inheritance = self._blueprint.inheritance
            actor = self._actors.remote(inheritance.environment, inheritance.path)
            self.members.append(Member(actor, deque([actor.__ray_call__.remote(_place())]), now))
        if len(self.members) <= wanted:
            self._all_wanted_at = now
        elif self._all_wanted_at < (rested := now - self._runtime.idle_seconds):
            idle = [member for member in self.ready if not member.tasks and member.since < rested]
            for member in (self.waiting + idle)[: len(self.members) - wanted]:
                self._release(member)

    def collect(self, timeout: float) -> Iterator[Report | Loss]:
        """Wait for the first answer, then take all that are ready."""
        heads = {member.calls[0]: member for member in self.members if member.calls}
        if not heads:
            time.sleep(timeout)
        elif ray.wait(list(heads), timeout=timeout)[0]:
            for call in ray.wait(list(heads), num_returns=len(heads), timeout=0)[0]:
                yield from self._receive(heads.pop(call))
        yield from self._enforce_deadlines(list(heads.values()))

    def start_afresh(self) -> None:
        """Forget the last workload, finished or not, and keep the replicas for the next."""
        self.lost = 0
        for member in self.waiting:  # nobody was waiting for them meanwhile
            member.since = time.monotonic()
        for member in self.ready:
            member.calls.clear()
            member.tasks, member.rules = {}, None

    def close(self) -> None:
        for member in list(self.members):
            self._release(member)

    def _receive(self, member: Member) -> Iterator[Report | Loss]:
        try:
            answer = ray.get(member.calls.popleft())
        except exceptions.RayError as error:
            yield self._lose(member, _describe(error), self._was_preempted(member, error), error)
            return
        member.since = time.monotonic()
        if member.node is None:
            member.node, member.worker = answer
            sizes = (self._runtime.batch_tokens, self._runtime.least_batch_tokens)
            member.calls.append(member.actor.load.remote(self._blueprint.loader, *sizes))
        elif not member.slots:
            member.slots, description = answer
            self._failed_loads = 0
            if description not in self._descriptions:
                log.info("Engine: %s.", description)
                self._descriptions.add(description)
        else:
            for outcome in answer.outcomes:
                del member.tasks[outcome.key]
            for level, note in answer.notes:
                log.log(level, "%s", note)
            yield answer

    def _lose(
        self, member: Member, why: str, preempted: bool, error: Exception | None = None
    ) -> Loss:
        self._release(member)
        self.lost += 1
        # What a crashed process printed would go with a private Ray's folder.
        raised = isinstance(error, exceptions.RayTaskError)
        details = str(error) if raised else log_tail(f"worker-{member.worker}-*.err", 4000)
        failure = Failure(
            why, re.sub("\x1b\\[[0-9;]*m|(?m:^:\\w+:.*\n)", "", details).strip() or None
        )
        if not member.slots and not preempted:
            self._note_failed_load(failure, error)
        log.warning("Lost a replica%s: %s", " with its node" if preempted else "", why)
        return Loss(list(member.tasks.values()), failure, preempted)

    def _note_failed_load(self, failure: Failure, error: Exception | None) -> None:
        """An error is final if the model has never loaded. After that, it may be one node's."""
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
    def _was_preempted(member: Member, error: Exception) -> bool:
        if isinstance(error, exceptions.ActorUnavailableError) or getattr(
            error, "preempted", False
        ):
            return True
        return any(node["NodeID"] == member.node and not node["Alive"] for node in ray.nodes())

    def _enforce_deadlines(self, silent: list[Member]) -> Iterator[Loss]:
        now, runtime = time.monotonic(), self._runtime
        for member in silent:
            key = "hang_seconds" if member.slots else "load_seconds"
            if member.node is not None and now - member.since > (limit := getattr(runtime, key)):
                why = f"it was silent for {limit:g} s (runtime.{key})"
                yield self._lose(member, why, preempted=False)
        if not (waiting := self.waiting):
            return
        self._stop_paying_for_broken_nodes(now)
        shape = f"{self._blueprint.cpus} CPU(s) and {self._blueprint.gpus} GPU(s)"
        if len(waiting) < len(self.members):  # while others work, the deadline does not run
            for member in waiting:
                member.since = now
            ending = "the others go on"
        elif (left := runtime.replica_wait_seconds - (now - waiting[0].since)) > 0:
            ending = f"giving up in {left:.0f} s"
        else:
            raise RunError(
                f"No node offered {shape} within {runtime.replica_wait_seconds:g} s "
                "(runtime.replica_wait_seconds). Check the cluster's node types and quotas."
                + autoscaler.report()
            )
        if now > self._remind_at:
            log.info(
                "%d replica(s) are waiting for a node with %s; %s.%s",
                *(len(waiting), shape, ending, autoscaler.report()),
            )
            self._remind_at = now + _REMINDER_SECONDS

    def _stop_paying_for_broken_nodes(self, now: float) -> None:
        if (failed := self._launches.failed_in_a_row()) < max(_FAILED_NODES, len(self.waiting)):
            return
        problem = (
            f"{failed} nodes in a row were launched and never joined the cluster. "
            "The head's monitor.log says where their set-up failed."
        )
        if len(self.waiting) == len(self.members):
            raise RunError(problem)
        log.warning("%s No more are asked for in the next hour.", problem)
        self._launches, self._paused_until = autoscaler.Launches(), now + _PAUSE_SECONDS

    def _release(self, member: Member) -> None:
        self.members.remove(member)
        ray.kill(member.actor)


def _place() -> Callable[[Any], tuple[str, str]]:
    """A lambda travels by value, so a worker need not import this package."""
    return lambda _: ((own := ray.get_runtime_context()).get_node_id(), own.get_worker_id())


def _describe(error: Exception) -> str:
    if isinstance(error, exceptions.RayTaskError):
        return f"{type(error.cause).__name__}: {' '.join(str(error.cause).split())[:1000]}"
    if isinstance(error, exceptions.OutOfMemoryError):
        return "Ray's memory monitor killed it"
    detail = next((line for line in str(error).splitlines()[1:] if line[:1].isalpha()), None)
    return (detail or first_line(error))[:300]
