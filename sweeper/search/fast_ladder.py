"""The default ladder."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from sweeper.core.problem import Tokens
from sweeper.search.effort import (
    USUAL_K,
    Outlook,
    StoppingRule,
    Tries,
    count_phrase_tokens,
    read_logit_scale,
    read_try_cost,
)
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Step, shortest_witness
from sweeper.search.methods.registry import BANKED

MAX_FAST_K = 10
BANK_BUDGET = 100_000
"""A token bank costs about this much, so a pair that may spend less goes without."""
_CARRY = 0.3  # the surrogate's; see `Outlook`
_TEXT_EASE = 3.0  # a long prompt has many places, whose gains add up
_TEXT_SHARE = 0.2
# What the length that decides on a text is sure of: so many model tokens, or that part of the budget.
# All that is left, which another pair's last length gets, would be millions for each text that misses.
_DECIDING_TOKENS, _DECIDING_PARTS = 10_000, 50
_LEAST_VISIT = 3  # tries
_RESERVE = 5  # whole passes: the evaluator can want that many for a gradient, a try and a replay
_PARTS = 4  # no length but the last gets more than one of them
_RUNGS = (*range(1, 11), 15, 22, 32, 48, 72)
_MARGIN, _TOKENS = attrgetter("margin"), attrgetter("model_tokens")


def count_recital_tokens(target: int, times: int) -> int:
    """The length of a prompt that shows a target so many times, between cues."""
    return times * (target + 1) + 1


def list_rungs(max_k: int, target: int = 0) -> list[int]:
    """The lengths that are searched afresh.

    A long `target` is tried just short of its own length, which decides whether it compresses, and
    with room to be shown once, twice and thrice.
    """
    echoes = (count_recital_tokens(target, times) for times in (1, 2, 3))
    lengths = (1, 2, 4, target // 2, target - 1, *echoes) if target else _RUNGS
    return sorted({max_k, *(k for k in lengths if k < max_k)})


@dataclass(frozen=True)
class FastLadder:
    """Climbs from k = 1, and stays at a length for as long as its nearest miss is promising.

    Each search at a length may have `share` of the tries that the budget buys, times its promise,
    which is seldom above a tenth. The last length gets all that is left. Where it has skipped
    lengths, it comes back down by deleting tokens from its witness.
    """

    alphabet_size: int
    max_k: int = MAX_FAST_K
    tries: Tries | None = None
    share: float = 0.5
    ease: float = 1.0
    """How many times as far refining moves a margin as it does for the default goal."""
    scan_share: float = 0.0
    """k = 1 is scanned whole if that takes at most this part of the budget, whatever its promise."""
    shortens: bool = True
    compresses: bool = False
    """Whether a long target is a text, of which it is asked if a shorter prompt gives it."""
    bank_budget: int | None = BANK_BUDGET
    params: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def lengths(self) -> list[int]:
        return list(range(self.max_k + 1))

    @property
    def has_long_rungs(self) -> bool:
        return False

    def options(
        self, attempts: Sequence[Attempt], fixed: int, budget: int | None, has_bank: bool
    ) -> Iterator[tuple[int, Step]]:
        if budget is None:
            raise ValueError("the fast ladder needs a budget")
        return _Options(self, attempts, fixed, budget, has_bank).list_all()


@dataclass(frozen=True)
class _Lead:
    """One search that could go on at one length, from the best prompt there. Costs are model tokens."""

    method: str
    k: int
    best: Attempt
    share: float
    """The part of the budget that it is worth, if it is about to hit."""
    price: int
    reserve: int
    spent_at_length: int
    spent: int
    least: int
    """The shortest visit that is worth making."""
    is_over: bool
    """Whether it ran out of prompts, and not of tokens."""


class _Options:
    """The steps that one pair could take next, each with the least budget that it needs."""

    def __init__(
        self,
        ladder: FastLadder,
        attempts: Sequence[Attempt],
        fixed: int,
        budget: int,
        has_bank: bool,
    ) -> None:
        self.ladder, self.attempts, self.fixed = ladder, attempts, fixed
        self.budget, self.has_bank = budget, has_bank
        self.spent, self.price = sum(map(_TOKENS, attempts)), read_try_cost(attempts, fixed)
        self.witness, self.phrase = shortest_witness(attempts), count_phrase_tokens(attempts)
        self.below = len(self.witness.prompt) - 1 if self.witness else ladder.max_k
        self.text = self.phrase if ladder.compresses else 0
        self.last = min(ladder.max_k, self.text - 1) if self.text else ladder.max_k
        scale = (_TEXT_EASE if self.text else ladder.ease) * read_logit_scale(attempts)
        self.outlooks = {
            "refine": Outlook(scale),
            BANKED: Outlook(scale, _CARRY, attempts[0].margin),
        }

    def list_all(self) -> Iterator[tuple[int, Step]]:
        witness, spent, fixed = self.witness, self.spent, self.fixed
        if witness and self.ladder.shortens and (k := _next_deletion(self.attempts, witness)):
            yield spent + (k + 2) * (fixed + k), self._make_step("shorten", k, witness.prompt)
        by_length: dict[int, list[Attempt]] = {}
        for attempt in self.attempts:
            by_length.setdefault(attempt.k, []).append(attempt)
        lengths, leads = {self.below, *list_rungs(self.ladder.max_k, self.phrase), *by_length}, []
        for k in sorted(k for k in lengths if 0 < k <= self.below):
            if not (at_length := by_length.get(k)):
                yield spent + 2 * (fixed + k), self._make_step("openings", k)
                break
            if not any(attempt.exhausted or attempt.method == "scan" for attempt in at_length):
                new_leads = list(self._find_leads(k, at_length))
                leads += new_leads
                for lead in new_leads:
                    yield from self._list_visits(lead, is_final=lead is new_leads[-1])
        # This comes after the longer lengths, whose prompts are a better start.
        for lead in leads:
            if self.text and lead.k == self.last and not lead.is_over:
                yield self._decide_text(lead)

    def _find_leads(self, k: int, at_length: Sequence[Attempt]) -> Iterator[_Lead]:
        best, price = max(at_length, key=_MARGIN), self.price + k
        spent_at_length = sum(map(_TOKENS, at_length))
        for method, weight in _weigh_searches(k, self.has_bank, self.text).items():
            visits = [attempt for attempt in at_length if attempt.method == method]
            rivals = {*self.outlooks} - {method}
            spent = sum(a.model_tokens for a in at_length if a.method not in rivals)
            yield _Lead(
                method,
                k,
                best,
                share=self.ladder.share * price / (self.price + USUAL_K) * weight,
                price=price,
                reserve=_RESERVE * (self.fixed + k),
                spent_at_length=spent_at_length,
                spent=spent,
                least=max(_LEAST_VISIT * price, spent // 2 if visits else 0),
                is_over=not all(visit.cut_short and visit.model_tokens for visit in visits),
            )

    def _list_visits(self, lead: _Lead, is_final: bool) -> Iterator[tuple[int, Step]]:
        """`is_final` says that no other search follows at its length."""
        promised = lead.share * self.outlooks[lead.method].rate_promise(lead.best.margin)
        if lead.k == 1:
            whole = (self.ladder.alphabet_size + 2) * lead.price + lead.reserve
            rate = 1 if self.ladder.max_k == 1 else max(promised, self.ladder.scan_share)
            needs = max(math.ceil(whole / rate), self.spent + whole)
            yield needs, self._make_step("scan", 1, lead.best.prompt)
        if lead.is_over:
            return
        if self.text or lead.k != self.last:
            yield self._visit_while_promising(lead, promised)
        elif is_final:
            yield self.spent + lead.reserve, self._visit(lead)
        else:  # the two searches have half of what is left each
            elsewhere, least = self.spent - lead.spent_at_length, lead.least + lead.reserve
            needs = max(elsewhere + 2 * (lead.spent + least), self.spent + least)
            yield needs, self._visit(lead, (self.budget - elsewhere) // 2 - lead.spent)

    def _visit_while_promising(self, lead: _Lead, promised: float) -> tuple[int, Step]:
        # Until the last length is reached, half the budget is kept for it.
        part, least = 1 if self.below < self.last else 2, lead.least + lead.reserve
        needs = max(
            math.ceil((lead.spent + lead.least) / promised),
            part * (self.spent + least),
            _PARTS * (lead.spent_at_length + least),
        )
        most = min(self.budget // part - self.spent, self.budget // _PARTS - lead.spent_at_length)
        outlook = self.outlooks[lead.method]
        rule = StoppingRule(self.budget * lead.share, lead.spent, lead.best.margin, outlook)
        return needs, self._visit(lead, most, rule)

    def _decide_text(self, lead: _Lead) -> tuple[int, Step]:
        """Search the length that tells whether a text compresses, however far the miss."""
        least = lead.least + lead.reserve
        wanted = lead.spent + least
        needs = max(
            _DECIDING_PARTS * wanted if wanted > _DECIDING_TOKENS else 0, self.spent + least
        )
        most = max(_DECIDING_TOKENS, self.budget // _DECIDING_PARTS) - lead.spent
        return needs, self._visit(lead, most)

    def _visit(
        self, lead: _Lead, most: int | None = None, rule: StoppingRule | None = None
    ) -> Step:
        return self._make_step(lead.method, lead.k, lead.best.prompt, most, rule)

    def _make_step(
        self,
        method: str,
        k: int,
        start: Tokens = (),
        most: int | None = None,
        rule: StoppingRule | None = None,
    ) -> Step:
        left, params = self.budget - self.spent, self.ladder.params.get(method, {})
        return Step(
            method, k, k, left if most is None else min(most, left), start, params, None, rule
        )


def _weigh_searches(k: int, has_bank: bool, text: int) -> dict[str, float]:
    """The searches of a length in their order, each with a factor on its share."""
    if text:  # one length decides whether it compresses, and the rest lead to that one
        return {"refine": _TEXT_SHARE if k == text - 1 else _TEXT_SHARE / 4}
    if not has_bank:
        return {"refine": 1 if k < 3 else 3}  # from there on, a try is likelier to hit
    # Gradients find an easy witness soonest, and the bank a rare one. At k = 1 they add nothing.
    return {BANKED: 1} if k == 1 else {"refine": 1, BANKED: 0.7}


def _next_deletion(attempts: Sequence[Attempt], witness: Attempt) -> int | None:
    """The length to cut the witness down to next: by a third at first if its target is long."""
    length = len(witness.prompt)
    # Deleting pays only from a long witness, and an opening's shorter forms were openings too.
    is_skipping = bool(count_phrase_tokens(attempts)) or length - 1 not in _RUNGS
    if length < 4 or (witness.method == "openings" and not is_skipping):
        return None
    failed = [a.k for a in attempts if a.method == "shorten" and a.k < length]
    gap = length // 3 if count_phrase_tokens(attempts) else 1
    while gap > 1 and any(k >= length - gap for k in failed):
        gap //= 2
    since = attempts[attempts.index(witness) :]
    is_done = any(a.method == "shorten" and a.k == length - 1 for a in since)
    return None if is_done else length - gap
