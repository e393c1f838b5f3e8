"""What an engine is asked and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]
Ids = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Alphabet:
    """The tokens that a job's prompts may hold."""

    ids: Ids


@dataclass(frozen=True, eq=False)
class Problem:
    """One pair as the model sees it: `before + prompt + after` should be followed by `target`."""

    before: Tokens
    after: Tokens
    target: Tokens
    alphabet: Alphabet
    banned: Tokens = ()
    """Tokens of the alphabet that this pair alone may not use."""

    @cached_property
    def tail(self) -> Tokens:
        """What follows the prompt. Feeding the target back scores all its tokens in one pass."""
        return self.after + self.target[:-1]

    def length(self, k: int) -> int:
        return len(self.before) + k + len(self.tail)

    def sequence(self, prompt: Sequence[int]) -> list[int]:
        return [*self.before, *prompt, *self.tail]

    def allowed(self) -> Ids:
        ids = self.alphabet.ids
        return ids[~np.isin(ids, self.banned)] if self.banned else ids

    def permits(self, tokens: Ids) -> NDArray[np.bool_]:
        ids = self.alphabet.ids
        found: NDArray[np.bool_] = (
            ids[np.searchsorted(ids, tokens).clip(max=len(ids) - 1)] == tokens
        )
        return found & ~np.isin(tokens, self.banned) if self.banned else found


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
