"""How much searching a pair gets, and how much of that one length is worth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from sweeper.core.goal import Goal
from sweeper.search.interface import Attempt

_NEAR = 0.2  # of the scale of the model's logits; a miss by this much gets a quarter of the effort
_FARTHEST = 100.0  # so that a large enough budget always gives a length more
USUAL_K = 10
_WHOLE_PASSES = 40  # replays and the like, which no cache serves
PHRASE_TOKENS = 5
_GUIDE = 0.3  # what a nat of a guiding target's loss counts for, as a share of a judge's scale


def read_logit_scale(attempts: Sequence[Attempt]) -> float:
    """How far apart the model's logits lay with no prompt, or 1 where that is not known."""
    return next((attempt.scale for attempt in attempts if attempt.scale), 1.0)


def count_phrase_tokens(attempts: Sequence[Attempt]) -> int:
    """The target's tokens if it is a whole phrase, which is searched in another way; else 0."""
    tokens = (attempts and attempts[0].target_tokens) or 0
    return tokens if tokens >= PHRASE_TOKENS else 0


def weigh_loss(attempts: Sequence[Attempt], goal: Goal) -> float:
    """How far the loss counts in a prompt's merit, beside a margin that shows too little progress.

    A long target's margin is that of its worst token alone, and a judge's may be only -1 or 1.
    """
    return _GUIDE * read_logit_scale(attempts) if goal.judge else count_phrase_tokens(attempts)


def scale_tries(target_tokens: int) -> float:
    """How many times the usual tries a target gets. A long one needs a long prompt, and more steps."""
    return target_tokens / 3 if target_tokens >= PHRASE_TOKENS else 1


@dataclass(frozen=True, slots=True)
class Outlook:
    """How far more search can be expected to move a pair's margin."""

    scale: float
    carry: float = 0.0
    """The share of the way from the `unprompted` margin that it may well go again."""
    unprompted: float = math.inf

    def rate_promise(self, margin: float) -> float:
        """From 1 for the nearest of misses down towards 0."""
        progress = margin - self.unprompted
        stride = _NEAR * self.scale + (self.carry * progress if 0 < progress < math.inf else 0)
        return 1 / (1 + min(max(-margin, 0.0) / stride, _FARTHEST)) ** 2


@dataclass(frozen=True, slots=True)
class StoppingRule:
    """One search at one length of one pair.

    In traces of the search, the chance that a try hits falls with the square of the best miss so
    far, and in proportion to the tries made. So it is the same everywhere when searches end here.
    """

    worth: float
    """The model tokens that it may have if its best margin is next to 0."""
    spent: int
    margin: float
    outlook: Outlook

    def left(self, margin: float = -math.inf) -> float:
        """The model tokens that it is still worth, once this margin has been seen too."""
        return self.worth * self.outlook.rate_promise(max(margin, self.margin)) - self.spent


def read_try_cost(attempts: Sequence[Attempt], fixed: int) -> int:
    """The model tokens of one try, without its prompt. It is less than `fixed` where some are cached."""
    return next((max(0, a.price - a.k) for a in attempts if a.price is not None), fixed)


@dataclass(frozen=True)
class Tries:
    """Makes one budget stand for a count of tries, so that a long pair gets as many as a short one."""

    budget: int
    count: int

    def times(self, factor: float) -> Self:
        budget, count = (math.ceil(amount * factor) for amount in (self.budget, self.count))
        return replace(self, budget=budget, count=count)

    def cap(self, budget: int, attempts: Sequence[Attempt], fixed: int) -> int:
        """The model tokens that a budget gives this pair."""
        return self.cap_for(
            budget, fixed, count_phrase_tokens(attempts), read_try_cost(attempts, fixed)
        )

    def cap_for(self, budget: int, fixed: int, target_tokens: int, price: int) -> int:
        """The same from the pair's sizes, for one that has had no attempt."""
        if budget < self.budget:
            return budget
        count = math.ceil(self.count * scale_tries(target_tokens))
        tokens = count * (price + USUAL_K) + _WHOLE_PASSES * max(0, fixed - price)
        return tokens if budget == self.budget else max(budget, tokens)

    def least_budget(
        self, tokens: int, budget: int, attempts: Sequence[Attempt], fixed: int
    ) -> int:
        """The least that gives this pair so many model tokens, for one that is under `budget` now."""
        if tokens <= self.cap(self.budget, attempts, fixed):
            return min(tokens, self.budget)
        return (
            tokens
            if budget < self.budget and tokens < self.budget
            else max(tokens, self.budget + 1)
        )
