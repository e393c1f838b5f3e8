"""What an engine is asked and what it answers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sweeper.core.problem import Floats, Ids, Problem, Tokens

ROUNDING = {"float32": 2e-3, "float16": 0.25, "bfloat16": 2.0}
"""The most that another batch or device is taken to move a margin, where the logits are small."""

RELATIVE_ROUNDING = {"float32": 2**-14, "float16": 2**-6, "bfloat16": 2**-4}
"""The same as a share of the largest logit. Some models' logits all lie near 1,000."""

USUAL_ROUNDING = 0.15
"""The share of that most by which two right passes differ on average. Up to 0.1 was measured."""

T = TypeVar("T")


def estimate_rounding(dtype: str, largest_logit: float) -> float:
    """The most that another batch or device is taken to move a margin."""
    return max(ROUNDING[dtype], RELATIVE_ROUNDING[dtype] * largest_logit)


def widen_rounding(problem: Problem, rounding: float) -> float:
    """Widen a rounding for a goal on probabilities, in which the errors of all tokens add up."""
    goal = problem.goal
    if goal.has_choices:
        return rounding * problem.tree.depth / goal.temperature
    return rounding if goal.is_greedy else rounding * problem.tree.depth / goal.temperature


@dataclass(frozen=True)
class Scores:
    """How well each prompt steers. A prompt that overflows has loss inf and margin -inf."""

    loss: Floats
    """[prompts] For the default goal: cross-entropy, the mean over the target's tokens."""
    margin: Floats
    """[prompts] Negative where the goal is missed.

    For the default goal: the target's logit less the best other, the least over its tokens.
    """
    leader: Ids
    """[prompts] The likeliest token at the target's first position."""
    model_tokens: int
    prefix_tokens: int = 0
    """Fixed tokens in front of the prompt that a cache serves, and `model_tokens` leaves out.

    It does not say whether the cache was warm, so neither does a pair's cost.
    """
    matched: Sequence[int] = ()
    """[prompts] How many of a target's first tokens greedy decoding gives."""
    leads: Sequence[Tokens] = ()
    """[prompts] With free tokens: all that follows the input, up to where it came closest."""
    said: Sequence[Tokens] = ()
    """[prompts] From `decode`: all that it said, up to a target's end or its own."""
    beside: Floats | None = None
    """[prompts, 2, tokens] The loss and the margin of each of the problem's `beside`."""
    reasoning: Sequence[Tokens] = ()
    """[prompts] What the model wrote before its answer."""

    @property
    def on_top(self) -> NDArray[np.bool_]:
        return self.margin >= 0


def spread_scores(scores: Scores | None, kept: NDArray[np.bool_]) -> Scores:
    """From the scores of the prompts that were `kept`, those of all. The others get the worst there are."""
    loss = np.full(len(kept), np.inf, dtype=np.float32)
    margin, leader = -loss, np.full(len(kept), -1)
    if scores is None:
        return Scores(loss, margin, leader, 0)
    loss[kept], margin[kept], leader[kept] = scores.loss, scores.margin, scores.leader

    def spread(values: Sequence[T], blank: T) -> list[T]:
        each = iter(values)
        return [next(each) if is_kept else blank for is_kept in kept] if values else []

    matched, costs = spread(scores.matched, 0), (scores.model_tokens, scores.prefix_tokens)
    leads, said, reasoning = (spread(v, ()) for v in (scores.leads, scores.said, scores.reasoning))
    return Scores(loss, margin, leader, *costs, matched, leads, said, reasoning=reasoning)


@dataclass(frozen=True)
class Surprisals:
    bits: Floats
    """[prompts] The negative logarithm of each one's probability, to the base 2."""
    model_tokens: int


@dataclass(frozen=True)
class Limit:
    """Where greedy decoding stops: after so many tokens, or once it has said one of the `ends`."""

    tokens: int
    ends: tuple[Tokens, ...] = ()

    @cached_property
    def _ends_by_size(self) -> dict[int, set[Tokens]]:
        return {size: {e for e in self.ends if len(e) == size} for size in map(len, self.ends)}

    def is_reached(self, said: Sequence[int]) -> bool:
        ended = (tuple(said[-size:]) in ends for size, ends in self._ends_by_size.items())
        return len(said) >= self.tokens or any(ended)

    def cut(self, said: Sequence[int]) -> Tokens:
        sizes = (size for size in range(1, len(said)) if self.is_reached(said[:size]))
        return tuple(said[: next(sizes, len(said))])


@dataclass(frozen=True)
class Written:
    """What greedy decoding gave after each prompt, with the end at which it stopped."""

    said: Sequence[Tokens]
    model_tokens: int

    @classmethod
    def charge(cls, problem: Problem, prompts: Ids, said: Sequence[Tokens]) -> "Written":
        """Count each input and every token that was decoded after it."""
        given = len(prompts) * (len(problem.before) + len(problem.after)) + prompts.size
        return cls(said, given + sum(map(len, said)))


@dataclass(frozen=True)
class TopKGradients:
    """For each position of a prompt, the tokens that its gradient favours, best first."""

    tokens: Ids
    """[k, top]"""
    near_target: Ids
    """[k, top] The same, when tokens are also favoured for being like the target."""
    model_tokens: int
    prefix_tokens: int = 0


@dataclass(frozen=True)
class Replay:
    """What the unchanged model does with one prompt, with its output layer in float32."""

    loss: float
    margin: float
    """At most 0 unless the target also wins outright in the model's dtype; at least 0 if `holds`."""
    rank: int | None
    """How many tokens have a higher logit, the worst over the target's tokens; or likelier choices."""
    model_tokens: int
    probability: float | None = None
    matched: int | None = None
    said: Tokens = ()
    """What greedy decoding gives, until it has said a target or left them all.

    Among choices it is the likeliest, and for a judge the reply.
    """
    scale: float | None = None
    """How far apart the leading logits lie, at the goal's temperature."""
    reasoning: Tokens | None = None
    holds: bool = field(kw_only=True)
    """Whether `generate` meets the goal: in the model's dtype, and with its rule for ties."""
    rounding: float = field(default=0.0, kw_only=True)
    """How far the margin may be from that of `generate` alone. It is 0 if that is what ran."""


class OutOfMemory(Exception):
    """The batch was too large. The engine is still usable."""


class EngineFailed(RuntimeError):
    """The engine is of no more use, through no fault of the search that happened to be asking."""


class LazyResults(Sequence[T]):
    """Answers that a device is still working on. Reading one waits for them all."""

    def __init__(self, wait: Callable[[], Iterable[T]]) -> None:
        self._wait = wait

    @cached_property
    def _answers(self) -> list[T]:
        return list(self._wait())

    def __len__(self) -> int:
        return len(self._answers)

    def __getitem__(self, index: Any) -> Any:
        return self._answers[index]


class Engine(Protocol):
    """Every method takes the requests of many pairs, and answers them in order, perhaps `LazyResults`."""

    @property
    def name(self) -> str:
        """Stored with each attempt."""

    @property
    def parameters(self) -> int:
        """The model's. One model token takes about as many multiplications."""

    @property
    def batch_tokens(self) -> int:
        """The size of batch that keeps the hardware busy."""

    @property
    def least_batch_tokens(self) -> int:
        """A smaller batch takes no less time."""

    @property
    def batches_in_flight(self) -> int:
        """How many batches it should have been given before the first one's answers are read."""

    @property
    def rounding(self) -> float:
        """A margin nearer to 0 than this may change sign with the batch that it is scored in."""

    @property
    def proves_misses(self) -> bool:
        """Whether a prompt that scores a miss by more than `rounding` is sure to miss alone too."""

    @property
    def prefix_weight(self) -> float:
        """What a token in front of the prompt adds to a batch: less than 1 where it is cached."""

    @property
    def bulk_prompts(self) -> int | None:
        """A request of so many prompts goes to `score_bulk`, however batches cut it up."""

    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        """Score prompts, given as [prompts, k]."""

    def score_bulk(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        """The same, in the way that suits a large request."""

    def decode(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        """Score prompts by letting the model go on, for a goal that gives it free tokens."""

    def write(self, batch: Sequence[tuple[Problem, Ids, Limit]]) -> Sequence[Written]:
        """Decode greedily after each prompt's input."""

    def write_alone(self, batch: Sequence[tuple[Problem, Ids, Limit]]) -> Sequence[Written]:
        """The same, each in a call of `generate` to itself."""

    def surprisals(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Surprisals]:
        """Measure how unlikely prompts are, after their problem's `context`."""

    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> Sequence[TopKGradients]:
        """Take the gradient at a prompt [k], and keep so many permitted tokens a position.

        Under a `max_surprisal`, tokens are also favoured for being likely in their place.
        """

    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        """Replay prompts: together where that changes nothing but rounding, and otherwise alone."""

    def replay_alone(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        """Replay each prompt in a call of `generate` to itself."""

    def likeliest(self, batch: Sequence[tuple[Tokens, int]]) -> Sequence[tuple[Ids, Floats]]:
        """So many of the likeliest tokens after a sequence, with their logits, replayed alone."""

    def neighbours(self, batch: Sequence[tuple[Problem, int, int]]) -> Sequence[Ids]:
        """So many permitted tokens whose embeddings are nearest to a token's, itself aside."""

    def activations(self, batch: Sequence[tuple[Ids]]) -> Sequence[Floats]:
        """What some layers are given for sequences [count, length], as [count, length, layers, width]."""

    def shortlist(self, batch: Sequence[tuple[Problem, Ids, Floats, int]]) -> Sequence[list[Ids]]:
        """Fit the finite merits of prompts [count, k], and keep so many permitted tokens a position."""

    def close(self) -> None: ...
