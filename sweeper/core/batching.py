"""Runs many generators at once, packing what they ask of the model into shared batches."""

import logging
from collections import deque
from collections.abc import Generator, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sweeper.core.engine import Engine, OutOfMemory, Scores
from sweeper.core.errors import Failure
from sweeper.core.problem import Ids, Problem, Tokens

log = logging.getLogger(__name__)

_PATIENCE = 12  # batches that a short queue may be passed over for a fuller one


@dataclass(frozen=True)
class Call:
    """One item for a batched method of the engine."""

    method: str
    item: tuple[Any, ...]
    tokens: int
    """What it adds to a batch; for `score`, what each of its prompts adds."""

    @staticmethod
    def score(problem: Problem, prompts: Ids) -> "Call":
        return Call("score", (problem, prompts), prompts.shape[1] + len(problem.tail))

    @staticmethod
    def swaps(problem: Problem, prompt: Ids, top: int) -> "Call":
        return Call("swaps", (problem, prompt, top), 2 * (len(prompt) + len(problem.tail)))

    @staticmethod
    def replay(problem: Problem, prompt: Tokens) -> "Call":
        return Call("replay", (problem, prompt), problem.length(len(prompt)))

    @staticmethod
    def likeliest(sequence: Tokens, count: int) -> "Call":
        return Call("likeliest", (sequence, count), len(sequence))

    @property
    def rows(self) -> int:
        return len(self.item[1]) if self.method == "score" else 1


Work = Generator[Call, Any, Any]


@dataclass(frozen=True)
class Outcome:
    """What one generator returned, or the error that it raised."""

    key: Hashable
    value: Any = None
    failure: Failure | None = None


@dataclass
class _Waiting:
    key: Hashable
    work: Work
    call: Call
    answered: int = 0
    parts: list[Scores] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return (self.call.rows - self.answered) * self.call.tokens


@dataclass
class _Queue:
    limit: int
    waiting: deque[_Waiting] = field(default_factory=deque)
    tokens: int = 0
    passed_over: int = 0


class Runner:
    def __init__(self, engine: Engine, batch_tokens: int | None = None) -> None:
        self._engine = engine
        limit = batch_tokens or engine.batch_tokens
        self._queues = {name: _Queue(limit) for name in ("score", "swaps", "replay", "likeliest")}
        self._outcomes: list[Outcome] = []
        self.model_tokens = 0

    def __len__(self) -> int:
        return sum(len(queue.waiting) for queue in self._queues.values())

    def add(self, key: Hashable, work: Work) -> None:
        self._resume(key, work, None)

    def clear(self) -> None:
        """Drop all work, and keep what has been learnt about the size of batches."""
        self._queues = {name: _Queue(queue.limit) for name, queue in self._queues.items()}
        self._outcomes = []

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def run_batch(self) -> None:
        """Make one call to the engine, and send each generator that is served its answer."""
        method, queue = self._choose_queue()
        taken = self._fill_batch(queue)
        try:
            answers = getattr(self._engine, method)([_item(*entry) for entry in taken])
        except OutOfMemory:
            self._halve(queue, taken)
            return
        for (waiting, rows), answer in zip(taken, answers, strict=True):
            queue.waiting.popleft()
            queue.tokens -= rows * waiting.call.tokens
            self.model_tokens += getattr(answer, "model_tokens", waiting.call.tokens)
            waiting.answered += rows
            if waiting.answered < waiting.call.rows:  # a large request waits its turn again
                waiting.parts.append(answer)
                queue.waiting.append(waiting)
            else:
                whole = join_scores([*waiting.parts, answer]) if waiting.parts else answer
                self._resume(waiting.key, waiting.work, whole)

    def _choose_queue(self) -> tuple[str, _Queue]:
        ready = {name: queue for name, queue in self._queues.items() if queue.waiting}
        overdue = [name for name, queue in ready.items() if queue.passed_over >= _PATIENCE]
        method = max(overdue or ready, key=lambda name: ready[name].tokens / ready[name].limit)
        for name, queue in ready.items():
            queue.passed_over = 0 if name == method else queue.passed_over + 1
        return method, ready[method]

    @staticmethod
    def _fill_batch(queue: _Queue) -> list[tuple[_Waiting, int]]:
        taken: list[tuple[_Waiting, int]] = []
        room = queue.limit
        for waiting in queue.waiting:
            rows = min(waiting.call.rows - waiting.answered, room // waiting.call.tokens)
            if rows < 1:
                return taken or [(waiting, 1)]
            taken.append((waiting, rows))
            room -= rows * waiting.call.tokens
        return taken

    def _halve(self, queue: _Queue, taken: list[tuple[_Waiting, int]]) -> None:
        tokens = sum(rows * waiting.call.tokens for waiting, rows in taken)
        if sum(rows for _, rows in taken) > 1:
            queue.limit = max(1, tokens // 2)
            log.warning("Out of memory: batches are now at most %d tokens.", queue.limit)
            return
        waiting = queue.waiting.popleft()
        queue.tokens -= waiting.tokens
        error = f"out of memory on a single sequence ({tokens} model tokens)"
        self._outcomes.append(Outcome(waiting.key, failure=Failure(error)))

    def _resume(self, key: Hashable, work: Work, answer: Any) -> None:
        try:
            call = work.send(answer)
        except StopIteration as finished:
            self._outcomes.append(Outcome(key, finished.value))
        except Exception as error:  # a fault in one search must not take the others with it
            self._outcomes.append(Outcome(key, failure=Failure.of(error)))
        else:
            if call.method in ("score", "swaps") and (before := call.item[0].before):
                weight = self._engine.prefix_weight * (2 if call.method == "swaps" else 1)
                call = replace(call, tokens=call.tokens + int(weight * len(before)))
            waiting, queue = _Waiting(key, work, call), self._queues[call.method]
            queue.waiting.append(waiting)
            queue.tokens += waiting.tokens


def join_scores(parts: list[Scores]) -> Scores:
    return Scores(
        np.concatenate([part.loss for part in parts]),
        np.concatenate([part.margin for part in parts]),
        np.concatenate([part.leader for part in parts]),
        sum(part.model_tokens for part in parts),
        parts[0].prefix_tokens,
    )


def _item(waiting: _Waiting, rows: int) -> tuple[Any, ...]:
    if waiting.call.method != "score":
        return waiting.call.item
    problem, prompts = waiting.call.item
    return problem, prompts[waiting.answered : waiting.answered + rows]
