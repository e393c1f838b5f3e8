"""Which rung a pair climbs next. It depends on the pair's attempts alone, so resuming is running."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from sweeper.core.problem import Tokens
from sweeper.search.interface import Attempt
from sweeper.search.methods import JUDGED_AT_THE_END

MAX_FAST_K = 10
_LEAST_VISIT = 12  # prompts; a shorter visit is spent on getting started
# Few pairs get as far as k = 4, so each can have more. Beyond it, another token is the cheaper way.
_EFFORT = {1: 1.0, 2: 1.0, 3: 1.0, 4: 2.0}
_LONG_EFFORT = 0.4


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

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None
    ) -> Iterator[tuple[int, Step]]:
        """Possible next steps, best first, each with the least budget that affords it."""


def decide(ladder: Ladder, attempts: Sequence[Attempt], fixed: int, budget: int | None) -> Decision:
    """`fixed` is the length of the pair's input without a prompt."""
    if not attempts:
        return Decision(Step("base", 0), 0)
    least = None
    for needs, step in ladder.options(attempts, fixed, budget):
        if budget is None or needs <= budget:
            return Decision(step, needs)
        least = needs if least is None else min(least, needs)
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

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None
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


PAPER = ListedLadder(
    (*(Rung("greedy", k) for k in (1, 2, 3)), *(Rung("gcg", k) for k in (4, 6, 8, 10)))
)


@dataclass(frozen=True)
class FastLadder:
    """Climbs from k = 1, and stays at a length for as long as its nearest miss is promising.

    Each length below the last may have about `share` of the budget, discounted by how far its best
    margin lies from 0. The last length gets all that is left.
    """

    alphabet_size: int
    max_k: int = MAX_FAST_K
    share: float = 0.13
    ease: float = 1.0
    """How many times as far refining moves a margin as it does for the default goal."""
    follows_margin: bool = True
    shortens: bool = True
    params: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def lengths(self) -> list[int]:
        return list(range(self.max_k + 1))

    @property
    def has_long_rungs(self) -> bool:
        return False

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None
    ) -> Iterator[tuple[int, Step]]:
        if budget is None:
            raise ValueError("the fast ladder needs a budget")
        witness = shortest_witness(attempts)
        spent = sum(attempt.model_tokens for attempt in attempts)

        def step(method: str, k: int, allowance: int, warm_start: Tokens = ()) -> Step:
            params = self.params.get(method, {})
            return Step(method, k, k, min(allowance, budget - spent), warm_start, params)

        below = len(witness.prompt) - 1 if witness else self.max_k
        # Deleting pays only from a long witness, and an opening's shorter forms were openings too.
        shortens = self.shortens and below >= 3 and witness and witness.method != "openings"
        if (
            shortens
            and witness
            and not any(a.method == "shorten" and a.k == below for a in attempts)
        ):
            needs = spent + (below + 2) * (fixed + below)
            yield needs, step("shorten", below, budget, witness.prompt)

        for k in range(1, below + 1):
            own, length = [attempt for attempt in attempts if attempt.k == k], fixed + k
            if not own:
                yield spent + 2 * length, step("openings", k, budget)
                return
            if any(attempt.exhausted or attempt.method == "scan" for attempt in own):
                continue
            best = max(own, key=lambda attempt: attempt.margin)
            # Counting what was granted ends the visits to a search that gives up early.
            granted = sum(a.allowance or 0 for a in own if a.method == "refine")
            least = max(_LEAST_VISIT * length, granted // 4)
            if k == self.max_k:
                used = spent + granted - sum(a.model_tokens for a in own if a.method == "refine")
                yield used + 4 * length, step("refine", k, budget - used, best.prompt)
                continue
            share = self._share(k, best.margin)
            # While there is no witness, half the budget is kept for the last length.
            part = 1 if witness else 2
            needs = max(math.ceil((granted + least) / share), part * (spent + least))
            allowance = min(max(least, int(budget * share) - granted), budget // part - spent)
            scans = k == 1 and allowance >= (self.alphabet_size + 4) * length
            yield needs, step("scan" if scans else "refine", k, allowance, best.prompt)

    def _share(self, k: int, margin: float) -> float:
        closable = self.ease * (0.3 + 0.4 * k)  # about how many logits refining wins here
        known = self.follows_margin and math.isfinite(margin)  # no opening may have been scored
        distance = min(max(-margin, 0.0), 100.0) / closable if known else 1.5
        return float(self.share * _EFFORT.get(k, _LONG_EFFORT) / (1 + distance**2) ** 1.5)
