"""All that a search needs: what it is given, and what it may ask for."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweeper.core.goal import Goal
from sweeper.core.problem import Ids, Tokens


@dataclass(frozen=True)
class Score:
    """Asks for the `loss` and `margin` of prompts [count, k], each an array [count]."""

    prompts: Ids | Sequence[Sequence[int]]


@dataclass(frozen=True)
class Gradient:
    """Asks for the `tokens` [k, top] that the gradient favours at each position of a prompt."""

    prompt: Ids | Sequence[int]
    top: int = 128


@dataclass(frozen=True)
class Neighbours:
    """Asks for the allowed tokens nearest to a token in the embedding. It costs no model tokens."""

    token: int
    count: int = 8


@dataclass(frozen=True)
class Suggest:
    """Asks for the tokens, up to `top` a position, that a regression on prompts' merits favours.

    Only a built-in search may ask, since a run learns the token bank for no other.
    """

    prompts: Sequence[Tokens]
    merits: Sequence[float]
    top: int


Search = Generator[Score | Gradient | Neighbours | Suggest, Any, Sequence[int] | Ids | None]
"""A search may return its final prompt; otherwise the best one that it scored is kept."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """What came of one rung. Its prompt is a witness if `reached`, else the nearest miss."""

    method: str
    k: int
    reached: bool
    prompt: Tokens
    loss: float
    margin: float
    model_tokens: int
    rung: int = 0
    allowance: int | None = None
    cut_short: bool = False
    """The allowance ran out before the search did."""
    exhausted: bool = False
    """Every prompt of this length was tried, and is sure to miss."""
    rank: int | None = None
    engine: str | None = None
    search_version: int | None = None
    probability: float | None = None
    matched: int | None = None
    """How many of a target's first tokens greedy decoding gave."""
    said: Tokens | None = None
    reasoning: Tokens | None = None
    """What the model wrote before its answer, under this prompt."""
    scale: float | None = None
    """For the pass with no prompt: how far apart the model's leading logits lay, or a judge's scores."""
    price: int | None = None
    """The model tokens that scoring one prompt took."""
    target_tokens: int | None = None
    """For the pass with no prompt: how many tokens the model must say at least."""


@dataclass(frozen=True, kw_only=True)
class Context:
    k: int
    """The length of prompt to look for. Shorter ones may be scored too."""
    before: Tokens
    """The fixed tokens in front of the prompt."""
    after: Tokens
    """The fixed tokens between the prompt and the target: by default, the state."""
    target: Tokens
    """Under a judge it is only a guide, and may be empty."""
    allowed: Ids
    """The tokens that a prompt may hold, in ascending order."""
    rng: np.random.Generator
    """The only source of randomness that keeps a run repeatable."""
    warm_start: Tokens = ()
    """The prompt that the scheduler suggests starting from. Its length need not be k."""
    earlier: tuple[Attempt, ...] = ()
    """The pair's attempts so far, oldest first."""
    separators: Tokens = ()
    """Allowed tokens that break text up, such as a newline or a full stop."""
    spellings: Tokens = ()
    """Allowed tokens that spell the target's first token another way, the most alike first."""
    goal: Goal = Goal()
    """Losses, margins and gradients already follow it, so a search need not look."""
    others: tuple[Tokens, ...] = ()
    """The pair's targets beside `target`."""
    has_state: bool = True
    """False where the prompt is the whole input, but for a BOS."""

    def allows(self, token: int) -> bool:
        place = self.allowed.searchsorted(token)
        return bool(place < len(self.allowed) and self.allowed[place] == token)
