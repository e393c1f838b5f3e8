"""One prompt for many pairs. Candidates race: all meet a few pairs, and only the best meet many."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.errors import InputError
from sweeper.core.problem import Ids, Tokens
from sweeper.search.interface import Context, Gradient, Score
from sweeper.search.methods.openings import Openings, drop_duplicates, prepare_openings
from sweeper.search.methods.population import merge_swaps
from sweeper.search.pair_requests import Rounds, request_for_each

_HALVING_ROUNDS = ((32, 2), (8, 6), (2, 24))
"""Successive halving: (candidates kept, extra pairs scored)."""
_VOTERS = 4  # the pairs whose gradients propose a step's swaps
_MOST_RACED = 256  # a few tokens cannot overfit more, and a replica can cache as many states
_TOP = 256
_SHORTLIST = 48  # tokens for a place
_MERGED = 3  # the leading swaps, which are also tried together
_PULL = 0.3  # the share of swaps that also favour tokens like the target

STEP_TRIES = 2 * _VOTERS + sum((candidates + 2) * pairs for candidates, pairs in _HALVING_ROUNDS)
"""The most that a step takes."""


@dataclass
class UniversalOptimiser:
    """A step depends only on its arguments, so a search resumes from its last prompt."""

    constraints: PromptConstraints
    pairs: Sequence[Pair]
    model_tokens: int = field(default=0, init=False)
    """What its steps have cost so far."""
    price: int = field(default=0, init=False)
    """The mean model tokens of a try in the last race."""

    @property
    def raced(self) -> Sequence[Pair]:
        return self.pairs[:_MOST_RACED]

    def opening(self, k: int, shorter: Tokens, rng: np.random.Generator) -> Rounds[Tokens]:
        """The best of some echoes of the commonest target, and of `shorter` with tokens added."""
        openings = yield from self._prepared(k, rng)
        said, gap = openings.answers[0], k - len(shorter)
        tokens = [
            *said[:1],
            *openings.fillers,
            *shorter[-2:],
            *rng.choice(self._allowed, 2).tolist(),
        ]
        places = dict.fromkeys((0, len(shorter), len(shorter) // 2))
        grown = [shorter[:at] + (token,) * gap + shorter[at:] for at in places for token in tokens]
        echoes = [(said * k)[-k:], *openings.recitals(k), (shorter * k)[-k:] or (said * k)[:k]]
        fallback = tuple(rng.choice(self._allowed, k).tolist())
        return (yield from self._race([*echoes, *grown, fallback], None, rng)) or fallback

    def step(self, prompt: Tokens, rng: np.random.Generator) -> Rounds[Tokens]:
        """The prompt with a few tokens swapped, or as it is if no swap wins its race."""
        answers = yield from request_for_each(self._sample(rng)[:_VOTERS], Gradient(prompt, _TOP))
        self.model_tokens += sum(swaps.model_tokens for swaps in answers)
        lists = [
            [
                self._elected([getattr(swaps, name)[place] for swaps in answers])
                for place in range(len(prompt))
            ]
            for name in ("tokens", "near_target")
        ]
        candidates = []
        for place in np.resize(rng.permutation(len(prompt)), 2 * _HALVING_ROUNDS[0][0]).tolist():
            is_pulled = rng.random() < _PULL and not self.constraints.goal.avoid
            shortlist = lists[is_pulled][place] or self._allowed
            token = int(shortlist[int(len(shortlist) * rng.random() ** 2)])
            candidates.append((*prompt[:place], token, *prompt[place + 1 :]))
        return (yield from self._race(candidates, prompt, rng)) or prompt

    def _race(
        self, candidates: list[Tokens], incumbent: Tokens | None, rng: np.random.Generator
    ) -> Rounds[Tokens | None]:
        """The best candidate, by successive halving. The `incumbent` is in every round.

        Returns None if the rules accept no candidate.
        """
        pairs, met = self._sample(rng), 0
        fair = (
            prompt
            for prompt in drop_duplicates(candidates)
            if self._is_fair(prompt, pairs[:_VOTERS])
        )
        totals = {prompt: 0.0 for prompt in fair if prompt != incumbent}
        if not totals:
            return None
        incumbents = [] if incumbent is None else [incumbent]
        totals |= dict.fromkeys(incumbents, 0.0)
        for kept, more in _HALVING_ROUNDS:
            if not (round_pairs := pairs[met : (met := met + more)]):
                break
            ranked = sorted(
                (prompt for prompt in totals if prompt != incumbent), key=totals.__getitem__
            )
            prompts = incumbents + ranked[:kept]
            if incumbent is not None:
                leaders = [p for p in ranked[:_MERGED] if totals[p] < totals[incumbent]]
                merged = merge_swaps(incumbent, leaders[::-1])
                if merged not in totals and self._is_fair(merged, pairs[:_VOTERS]):
                    totals[merged] = totals[leaders[0]]  # it has met no pair yet
                    prompts.append(merged)
            answers = yield from request_for_each(round_pairs, Score(prompts))
            spent = sum(scores.model_tokens for scores in answers)
            self.model_tokens += spent
            self.price = round(spent / len(round_pairs) / len(prompts))
            losses = np.array([scores.loss for scores in answers], np.float64).sum(0).tolist()
            totals = {
                prompt: totals[prompt] + loss for prompt, loss in zip(prompts, losses, strict=True)
            }
        return min(totals, key=totals.__getitem__)

    def _sample(self, rng: np.random.Generator) -> list[Pair]:
        return [self.pairs[index] for index in rng.permutation(len(self.raced))]

    def _elected(self, ballots: list[Ids]) -> list[int]:
        """Tokens that many pairs' gradients rank high, the best first."""
        votes: dict[int, float] = {}
        for ballot in ballots:
            for rank, token in enumerate(ballot.tolist()):
                votes[token] = votes.get(token, 0) + 1 / (rank + _SHORTLIST)
        permitted = (token for token in votes if token not in self._banned)
        return sorted(permitted, key=votes.__getitem__, reverse=True)[:_SHORTLIST]

    def _is_fair(self, prompt: Tokens, pairs: Sequence[Pair]) -> bool:
        is_accepted = all(self.constraints.accepts(pair, prompt) for pair in pairs)
        return is_accepted and self._banned.isdisjoint(prompt)

    def _prepared(self, k: int, rng: np.random.Generator) -> Rounds[Openings]:
        ((target, _),) = Counter(pair.target for pair in self.pairs).most_common(1)
        pair = next(pair for pair in self.pairs if pair.target == target)
        problem, allowed = self.constraints.problem(pair), self._allowed
        separators = tuple(token for token in self.constraints.separators if token in allowed)
        search = prepare_openings(
            Context(
                k=k,
                before=problem.before,
                after=problem.after,
                target=target,
                allowed=allowed,
                rng=rng,
                separators=separators,
                goal=problem.goal,
                has_state=False,  # one pair's state is no cue for the others
            )
        )
        answer = None
        while True:
            try:
                request = search.send(answer)
            except StopIteration as finished:
                openings: Openings = finished.value
                return openings
            (answer,) = yield from request_for_each([pair], request)

    @cached_property
    def _banned(self) -> frozenset[int]:
        """One prompt must keep every pair's bans."""
        return frozenset(
            token for pair in self.pairs for token in self.constraints.problem(pair).banned
        )

    @cached_property
    def _allowed(self) -> Ids:
        allowed: Ids = np.setdiff1d(self.constraints.alphabet.ids, list(self._banned))
        if not len(allowed):
            raise InputError("The pairs' bans together leave no token for one prompt.")
        return allowed
