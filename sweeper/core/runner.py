"""Runs many generators at once, packing what they ask of the model into shared batches."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sweeper.core.engine import Engine, EngineFailed, OutOfMemory, Scores, Surprisals, Written
from sweeper.core.errors import Failure
from sweeper.core.task import BY_ROW, PASSLESS, Call, Outcome, Work

log = logging.getLogger(__name__)

_METHODS = (
    *BY_ROW,
    "score_bulk",
    "swaps",
    "replay",
    "replay_alone",
    "write_alone",
    "likeliest",
    "activations",
    *PASSLESS,
)
_PATIENCE = 12  # batches that a short queue may be passed over for a fuller one
_BATCHES_BEFORE_GROWING = 50  # after running out of memory; twice as many after each time


@dataclass(slots=True)
class _Request:
    key: Hashable
    work: Work
    call: Call
    row_tokens: int
    """What each row adds to a batch, with the tokens in front of its prompt."""
    unsent: int
    """How many of its rows have yet to go to the engine."""
    parts: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class _Batch:
    requests: list[tuple[_Request, bool]]
    """Each with whether this batch holds its last rows."""
    tokens: int
    answers: Sequence[Any]


@dataclass
class _Queue:
    most: int
    limit: int
    """The tokens of a batch: `most`, unless memory has run out."""
    waiting: deque[_Request] = field(default_factory=deque)
    tokens: int = 0
    passed_over: int = 0
    shortages: int = 0
    batches_since_change: int = 0

    def halve(self, tokens: int) -> None:
        self.limit, self.batches_since_change = max(1, tokens // 2), 0
        self.shortages += 1

    def regrow(self) -> None:
        """Count a batch that fitted. The memory may have been short only for a while."""
        self.batches_since_change += 1
        if self.batches_since_change > _BATCHES_BEFORE_GROWING << self.shortages:
            self.limit, self.batches_since_change = min(self.most, self.limit * 3 // 2 + 1), 0


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """With many searches open, collecting in the middle of a batch takes a quarter of the host's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Runner:
    def __init__(
        self, engine: Engine, batch_tokens: int | None = None, least_batch_tokens: int | None = None
    ) -> None:
        self._engine = engine
        self._least = (
            engine.least_batch_tokens if least_batch_tokens is None else least_batch_tokens
        )
        limit = batch_tokens or engine.batch_tokens
        self._queues = {name: _Queue(limit, limit) for name in _METHODS}
        self._in_flight: deque[_Batch] = deque()
        self._outcomes: list[Outcome] = []
        self._open = self.model_tokens = 0

    def __len__(self) -> int:
        return self._open

    def add(self, key: Hashable, work: Work) -> None:
        self._open += 1
        self._resume(key, work, None)

    def clear(self) -> None:
        """Drop all work, and keep what has been learnt about the size of batches."""
        while self._in_flight:
            list(self._in_flight.popleft().answers)
        for queue in self._queues.values():
            queue.waiting, queue.tokens = deque(), 0
        self._outcomes, self._open = [], 0

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    @_pause_garbage_collection()
    def run_batch(self) -> None:
        """Give the engine all the batches that it can have, and hand out the oldest one's answers.

        The engine works on the others while the searches do their part on the host.
        """
        # These need no pass, so their searches can still join the next batch.
        for method in PASSLESS:
            while self._queues[method].waiting and self._launch(method):
                self._hand_out(self._in_flight.pop())
        while len(self._in_flight) < self._engine.batches_in_flight and self._queued:
            if not self._launch(self._choose_queue()):
                break
        if self._in_flight:
            self._hand_out(self._in_flight.popleft())

    @property
    def _queued(self) -> int:
        return sum(queue.tokens for queue in self._queues.values())

    def _launch(self, method: str) -> bool:
        queue = self._queues[method]
        # With little work, one batch that took it all would leave none to overlap with it.
        in_all = self._queued + sum(batch.tokens for batch in self._in_flight)
        share = max(-(-in_all // self._engine.batches_in_flight), self._least)
        taken = self._fill_batch(queue, min(queue.limit, share))
        try:
            answers = getattr(self._engine, method)([_take_rows(*entry) for entry in taken])
        except OutOfMemory:
            self._halve(queue, taken)
            return False
        tokens = sum(rows * request.row_tokens for request, rows in taken)
        queue.tokens -= tokens
        queue.regrow()
        for request, rows in taken:
            queue.waiting.popleft()
            request.unsent -= rows
            if request.unsent:  # a large request waits its turn again
                queue.waiting.append(request)
        requests = [(request, not request.unsent) for request, _ in taken]
        self._in_flight.append(_Batch(requests, tokens, answers))
        return True

    def _hand_out(self, batch: _Batch) -> None:
        for (request, is_last), answer in zip(batch.requests, batch.answers, strict=True):
            if request.call.method not in PASSLESS:
                self.model_tokens += getattr(answer, "model_tokens", request.row_tokens)
            if not is_last:
                request.parts.append(answer)
                continue
            if request.parts:
                join = _JOINS.get(request.call.method, join_scores)
                answer = join([*request.parts, answer])
            self._resume(request.key, request.work, answer)

    def _choose_method(self, call: Call) -> str:
        bulk = self._engine.bulk_prompts
        return (
            "score_bulk" if call.method == "score" and bulk and call.rows >= bulk else call.method
        )

    def _choose_queue(self) -> str:
        ready = {name: queue for name, queue in self._queues.items() if queue.waiting}
        overdue = [name for name, queue in ready.items() if queue.passed_over >= _PATIENCE]
        method = max(overdue or ready, key=lambda name: ready[name].tokens / ready[name].limit)
        for name, queue in ready.items():
            queue.passed_over = 0 if name == method else queue.passed_over + 1
        return method

    @staticmethod
    def _fill_batch(queue: _Queue, room: int) -> list[tuple[_Request, int]]:
        taken: list[tuple[_Request, int]] = []
        for request in queue.waiting:
            rows = min(request.unsent, room // request.row_tokens)
            if rows < 1:
                return taken or [(request, 1)]
            taken.append((request, rows))
            room -= rows * request.row_tokens
        return taken

    def _halve(self, queue: _Queue, taken: list[tuple[_Request, int]]) -> None:
        tokens = sum(rows * request.row_tokens for request, rows in taken)
        if sum(rows for _, rows in taken) > 1:
            queue.halve(tokens)
            log.warning("Out of memory: batches are now at most %d tokens.", queue.limit)
            return
        if self._in_flight:  # it may fit once they are done
            return
        request = queue.waiting.popleft()
        queue.tokens -= request.unsent * request.row_tokens
        error = f"out of memory on a single sequence ({tokens} model tokens)"
        self._end(Outcome(request.key, failure=Failure(error)))

    def _end(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        self._open -= 1

    def _resume(self, key: Hashable, work: Work, answer: Any) -> None:
        try:
            call = work.send(answer)
        except StopIteration as finished:
            self._end(Outcome(key, finished.value))
        except EngineFailed:
            raise
        except Exception as error:  # a fault in one search must not take the others with it
            self._end(Outcome(key, failure=Failure.of(error)))
        else:
            tokens, rows = call.tokens, call.rows
            if call.method in ("score", "swaps") and (before := call.item[0].before):
                weight = self._engine.prefix_weight * (2 if call.method == "swaps" else 1)
                tokens += int(weight * len(before))
            queue = self._queues[self._choose_method(call)]
            queue.waiting.append(_Request(key, work, call, tokens, rows))
            queue.tokens += rows * tokens


def join_scores(parts: list[Scores]) -> Scores:
    if len(parts) == 1:
        return parts[0]
    beside = [part.beside for part in parts if part.beside is not None]
    return Scores(
        np.concatenate([part.loss for part in parts]),
        np.concatenate([part.margin for part in parts]),
        np.concatenate([part.leader for part in parts]),
        sum(part.model_tokens for part in parts),
        parts[0].prefix_tokens,
        [count for part in parts for count in part.matched],
        [lead for part in parts for lead in part.leads],
        [said for part in parts for said in part.said],
        np.concatenate(beside) if beside else None,
        [reasoning for part in parts for reasoning in part.reasoning],
    )


def join_written(parts: list[Written]) -> Written:
    said = [tokens for part in parts for tokens in part.said]
    return Written(said, sum(part.model_tokens for part in parts))


def _join_surprisals(parts: list[Surprisals]) -> Surprisals:
    bits = np.concatenate([part.bits for part in parts])
    return Surprisals(bits, sum(part.model_tokens for part in parts))


_JOINS: dict[str, Callable[[list[Any]], Any]] = {
    "write": join_written,
    "surprisals": _join_surprisals,
}


def _take_rows(request: _Request, rows: int) -> tuple[Any, ...]:
    if request.call.method not in BY_ROW:
        return request.call.item
    problem, prompts, *rest = request.call.item
    sent = len(prompts) - request.unsent
    return problem, prompts[sent : sent + rows], *rest
