"""A task is a generator that yields calls of the engine, and is sent their answers."""

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sweeper.core.constraints import PromptConstraints
from sweeper.core.engine import Engine, Limit
from sweeper.core.errors import Failure
from sweeper.core.problem import Floats, Ids, Problem, Tokens

BY_ROW = ("score", "decode", "write", "surprisals")  # their requests can be cut up
PASSLESS = ("neighbours", "shortlist")  # they do not run the model
_VOCABULARY_ROW_TOKENS = 16  # a row of the vocabulary takes about the memory of so many
_PREDICTED_TOKENS = 4  # what a token counts for where it has logits too
_DECODED_TO_ONE = 8  # a decoded token keeps only its keys and values, so a batch has room for more


class Call(NamedTuple):
    """One item for a batched method of the engine."""

    method: str
    item: tuple[Any, ...]
    tokens: int
    """What it adds to a batch; where it has prompts to score, what each adds."""

    @staticmethod
    def score(problem: Problem, prompts: Ids) -> "Call":
        if problem.goal.within:
            return Call("decode", (problem, prompts), problem.length(prompts.shape[1]))
        return Call("score", (problem, prompts), prompts.shape[1] + len(problem.tail))

    @staticmethod
    def write(problem: Problem, prompts: Ids, limit: Limit, *, alone: bool = False) -> "Call":
        """Written `alone`, there is one prompt."""
        given = len(problem.before) + prompts.shape[1] + len(problem.after)
        tokens = given + limit.tokens // _DECODED_TO_ONE
        return Call("write_alone" if alone else "write", (problem, prompts, limit), tokens)

    @staticmethod
    def surprisals(problem: Problem, prompts: Ids) -> "Call":
        tokens = len(problem.context) + _PREDICTED_TOKENS * prompts.shape[1]
        return Call("surprisals", (problem, prompts), tokens)

    @staticmethod
    def swaps(problem: Problem, prompt: Ids, top: int) -> "Call":
        return Call("swaps", (problem, prompt, top), 2 * (len(prompt) + len(problem.tail)))

    @staticmethod
    def replay(problem: Problem, prompt: Tokens, *, alone: bool = False) -> "Call":
        method = "replay_alone" if alone else "replay"
        return Call(method, (problem, prompt), problem.cost(len(prompt)))

    @staticmethod
    def likeliest(sequence: Tokens, count: int) -> "Call":
        return Call("likeliest", (sequence, count), len(sequence))

    @staticmethod
    def neighbours(problem: Problem, token: int, count: int) -> "Call":
        return Call("neighbours", (problem, token, count), _VOCABULARY_ROW_TOKENS)

    @staticmethod
    def activations(sequences: Ids) -> "Call":
        return Call("activations", (sequences,), sequences.size)

    @staticmethod
    def shortlist(problem: Problem, prompts: Ids, merits: Floats, top: int) -> "Call":
        tokens = _VOCABULARY_ROW_TOKENS * prompts.shape[1]
        return Call("shortlist", (problem, prompts, merits, top), tokens)

    @property
    def rows(self) -> int:
        return len(self.item[1]) if self.method in BY_ROW else 1


Work = Generator[Call, Any, Any]


@dataclass(frozen=True)
class Outcome:
    """What one generator returned, or the error that it raised."""

    key: Hashable
    value: Any = None
    failure: Failure | None = None


def intercept_calls(work: Work, serve: Callable[[Call], Work]) -> Work:
    """The same work, with each of its calls put to `serve`, which may pass it on to the engine."""
    answer = None
    while True:
        try:
            call = work.send(answer)
        except StopIteration as finished:
            return finished.value
        answer = yield from serve(call)


class Task(Protocol):
    @property
    def key(self) -> Hashable:
        """No two tasks in flight share it."""

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work: ...
