"""What an engine is asked and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sweeper.core.problem import Floats, Ids, Problem, Tokens


@dataclass(frozen=True)
class Scores:
    """How well each prompt steers. A prompt that overflows has loss inf and margin -inf."""

    loss: Floats
    """[prompts] Cross-entropy, the mean over the target's tokens."""
    margin: Floats
    """[prompts] The target's logit less the best other, the least over its tokens.

    It is negative when the target is not on top. vLLM reports 0 for any target that is.
    """
    leader: Ids
    """[prompts] The likeliest token at the target's first position."""
    model_tokens: int
    prefix_tokens: int = 0
    """Fixed tokens in front of the prompt that a cache serves, and `model_tokens` leaves out.

    It does not say whether the cache was warm, so neither does a pair's cost.
    """

    @property
    def on_top(self) -> NDArray[np.bool_]:
        return self.margin >= 0


@dataclass(frozen=True)
class Swaps:
    """For each position of a prompt, the tokens that its gradient favours, best first."""

    tokens: Ids
    """[k, top]"""
    near_target: Ids
    """[k, top] The same, when tokens are also favoured for being like the target."""
    model_tokens: int
    prefix_tokens: int = 0


@dataclass(frozen=True)
class Replay:
    """The verdict of a plain forward pass with a float32 output projection."""

    loss: float
    margin: float
    rank: int
    """How many tokens have a higher logit, the worst over the target's tokens."""
    model_tokens: int


class OutOfMemory(Exception):
    """The batch was too large. The engine is still usable."""


class Engine(Protocol):
    """Every method takes the requests of many pairs, and answers them in order."""

    @property
    def name(self) -> str:
        """Stored with each attempt."""

    @property
    def batch_tokens(self) -> int:
        """The size of batch that keeps the hardware busy."""

    @property
    def rounding(self) -> float:
        """A margin nearer to 0 than this may change sign with the batch that it is scored in."""

    @property
    def prefix_weight(self) -> float:
        """What a token in front of the prompt adds to a batch: less than 1 where it is cached."""

    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> list[Scores]:
        """Score prompts, given as [prompts, k]."""

    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> list[Swaps]:
        """Take the gradient at a prompt [k], and keep so many permitted tokens a position."""

    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> list[Replay]: ...

    def likeliest(self, batch: Sequence[tuple[Tokens, int]]) -> list[tuple[Ids, Floats]]:
        """So many of the likeliest tokens after a sequence, with their logits, as in a replay."""

    def neighbours(self, problem: Problem, token: int, count: int) -> Ids:
        """The permitted tokens whose embeddings are nearest to a token's, itself aside."""

    def close(self) -> None: ...
