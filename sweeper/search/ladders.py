"""Which rung a pair climbs next. It depends on the pair's attempts alone, so resuming is running."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from sweeper.core.problem import Tokens
from sweeper.search.effort import StoppingRule, Tries
from sweeper.search.interface import Attempt
from sweeper.search.methods.registry import BANKED, JUDGED_AT_THE_END


@dataclass(frozen=True, slots=True)
class Step:
    """A rung as it is handed to a replica."""

    method: str
    k: int
    rung: int = 0
    allowance: int | None = None
    warm_start: Tokens = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    search_path: str | None = None
    stopping_rule: StoppingRule | None = None
    """Where set, the rung also ends once its margins say that this length is worth no more."""


@dataclass(frozen=True, slots=True)
class Decision:
    step: Step | None
    """None when the pair is done under this budget."""
    needs_budget: int | None
    """The least budget that gives the pair another step; None if no budget does."""


class Ladder(Protocol):
    @property
    def lengths(self) -> list[int]: ...

    @property
    def has_long_rungs(self) -> bool:
        """Whether a single rung may fill a replica for minutes."""

    @property
    def tries(self) -> Tries | None:
        """Set where the job gave no budget."""

    @property
    def bank_budget(self) -> int | None:
        """The least budget under which it uses the token bank. None if it never does."""

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None, has_bank: bool
    ) -> Iterator[tuple[int, Step]]:
        """Possible next steps, best first, each with the least budget that affords it."""


def uses_bank(ladder: Ladder, budget: int | None) -> bool:
    return ladder.bank_budget is not None and (budget or math.inf) >= ladder.bank_budget


def decide(ladder: Ladder, attempts: Sequence[Attempt], fixed: int, budget: int | None) -> Decision:
    """`fixed` is the length of the pair's input without a prompt."""
    if not attempts:
        return Decision(Step("base", 0), 0)
    tries, least = ladder.tries, None
    cap = tries.cap(budget, attempts, fixed) if tries and budget else budget
    has_bank = uses_bank(ladder, budget)
    for tokens, step in ladder.options(attempts, fixed, cap, has_bank):
        needs = tries.least_budget(tokens, budget, attempts, fixed) if tries and budget else tokens
        if cap is None or tokens <= cap:
            return Decision(step, needs)
        least = needs if least is None else min(least, needs)
    if ladder.bank_budget and not has_bank:  # a budget that brings the bank brings other steps
        with_bank = decide(ladder, attempts, fixed, ladder.bank_budget).needs_budget
        with_bank = None if with_bank is None else max(with_bank, ladder.bank_budget)
        least = least if least is not None and least < ladder.bank_budget else with_bank
    return Decision(None, least)


def shortest_witness(attempts: Sequence[Attempt]) -> Attempt | None:
    return min((a for a in attempts if a.reached), key=lambda a: len(a.prompt), default=None)


@dataclass(frozen=True)
class Rung:
    method: str
    k: int
    params: Mapping[str, Any] = field(default_factory=dict)
    budget: int | None = None


@dataclass(frozen=True)
class ListedLadder:
    """Climbs its rungs in order, passing over those that cannot shorten the witness.

    Under a budget, a rung without one of its own gets an equal share of what is left.
    """

    rungs: tuple[Rung, ...]
    search_path: str | None = None

    @property
    def lengths(self) -> list[int]:
        return sorted({0, *(rung.k for rung in self.rungs)})

    @property
    def has_long_rungs(self) -> bool:
        return any(rung.method in JUDGED_AT_THE_END for rung in self.rungs)

    @property
    def tries(self) -> None:
        return None

    @property
    def bank_budget(self) -> int | None:
        return 0 if any(rung.method == BANKED for rung in self.rungs) else None

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None, has_bank: bool
    ) -> Iterator[tuple[int, Step]]:
        witness = shortest_witness(attempts)
        shortest = len(witness.prompt) if witness else math.inf
        spent = sum(attempt.model_tokens for attempt in attempts)
        last = {attempt.rung: attempt for attempt in attempts[1:]}
        useful = [(index, rung) for index, rung in enumerate(self.rungs) if rung.k < shortest]
        fresh = [(index, rung) for index, rung in useful if index not in last]
        cut = [(index, rung) for index, rung in useful if index in last and last[index].cut_short]
        for index, rung in fresh + cut:
            least = 2 * (fixed + rung.k)
            if index in last:  # the budget cut it short: again, once it can have much more
                had = last[index].allowance or 0
                if rung.budget is not None and had >= rung.budget:
                    continue
                least = max(least, min(2 * had, rung.budget or 2 * had))
            sharers = 1 if rung.budget else len(cut if index in last else fresh)
            allowance = rung.budget
            if budget is not None:
                allowance = min((budget - spent) // sharers, rung.budget or budget)
            below = [last[i].prompt for i in sorted(last) if i < index and last[i].prompt]
            warm_start = below[-1] if below else ()
            step = Step(
                rung.method, rung.k, index, allowance, warm_start, rung.params, self.search_path
            )
            yield spent + least * sharers, step


@dataclass(frozen=True)
class CappedLadder:
    """Another ladder under a cap of its own, whatever the run's budget."""

    ladder: Ladder
    cap: int

    @property
    def lengths(self) -> list[int]:
        return self.ladder.lengths

    @property
    def has_long_rungs(self) -> bool:
        return self.ladder.has_long_rungs

    @property
    def tries(self) -> None:
        return None

    @property
    def bank_budget(self) -> int | None:
        return 0 if uses_bank(self.ladder, self.cap) else None

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None, has_bank: bool
    ) -> Iterator[tuple[int, Step]]:
        options = self.ladder.options(attempts, fixed, self.cap, has_bank)
        return ((0, step) for needs, step in options if needs <= self.cap)


PAPER = ListedLadder(
    (*(Rung("greedy", k) for k in (1, 2, 3)), *(Rung("gcg", k) for k in (4, 6, 8, 10)))
)
