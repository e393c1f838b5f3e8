"""MiniPrompt's procedure as a ladder (Schwarzschild et al., arXiv:2404.15146)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sweeper.search.interface import Attempt, Context, Search
from sweeper.search.ladders import Step
from sweeper.search.methods.paper import gcg

_STRIDE = 5
LONGEST = 5
"""Times the target's tokens."""


def gcg_to_first_hit(context: Context, *, steps: int) -> Search:
    """Under this name the referee ends it at its first witness, where it would let `gcg` run on."""
    return gcg(context, steps=steps, top=250, batch=100)


@dataclass(frozen=True)
class MiniPrompt:
    """Down one after a hit and up five after a miss, between the longest miss and the shortest hit."""

    max_k: int
    steps: int = 200
    has_long_rungs: bool = True
    tries: None = None

    @property
    def lengths(self) -> list[int]:
        return list(range(self.max_k + 1))

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None
    ) -> Iterator[tuple[int, Step]]:
        base, *tried = attempts
        missed = max((attempt.k for attempt in tried if not attempt.reached), default=0)
        longest = min(self.max_k, LONGEST * (base.target_tokens or 1))
        hit = min((attempt.k for attempt in attempts if attempt.reached), default=longest + 1)
        k = hit - 1 if tried and tried[-1].reached else missed + _STRIDE
        spent = sum(attempt.model_tokens for attempt in attempts)
        if missed < k < hit and not attempts[-1].cut_short:
            left = None if budget is None else budget - spent
            yield (
                spent,
                Step(f"{__name__}:gcg_to_first_hit", k, k, left, params={"steps": self.steps}),
            )
