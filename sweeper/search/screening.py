"""Spares decoding: candidates are scored after what the model last wrote, and only the best decoded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sweeper.core.engine import Scores
from sweeper.core.problem import Ids, Problem, Tokens
from sweeper.search.generation import Scoring
from sweeper.search.interface import Attempt

DECODED_SHARE, LEAST_DECODED = 1 / 4, 4
"""Of a request's prompts. None is passed over for a poor guess alone: it may change what is written."""


@dataclass
class Screen:
    """Keeps the lead of the best prompt that has been decoded, and guesses others' scores from it."""

    problem: Problem
    lead: Tokens
    margin: float = -math.inf
    """That prompt's."""

    @classmethod
    def resume(cls, problem: Problem, earlier: Sequence[Attempt], k: int) -> "Screen | None":
        """Start from a pair's nearest miss. None for a goal that has nothing to guess from."""
        goal = problem.goal
        if goal.judge or not (
            (goal.reasoning and goal.reasoning.tokens) or (goal.within and not goal.is_greedy)
        ):
            return None
        misses = [a for a in earlier if not a.reached and a.reasoning is not None]
        nearest = max(misses, key=lambda a: (a.k == k, a.margin), default=None)
        if nearest is None or goal.reasoning is None:
            return cls(problem, ())
        lead = (nearest.reasoning or ()) + goal.reasoning.then_ids
        return cls(problem, lead, nearest.margin if nearest.k == k else -math.inf)

    def score(
        self,
        prompts: Ids,
        guess: Callable[[Problem, Ids], Scoring],
        decode: Callable[[Ids], Scoring],
    ) -> Scoring:
        """No guess is left above a true margin, so that a search builds only on what is real."""
        count = max(LEAST_DECODED, math.ceil(DECODED_SHARE * len(prompts)))
        if count >= len(prompts):
            return self._keep_best_lead((yield from decode(prompts)))
        guesses = yield from guess(self.problem.having_said(self.lead), prompts)
        chosen = np.argsort(-guesses.margin, kind="stable")[:count]
        decoded = self._keep_best_lead((yield from decode(prompts[chosen])))
        ceiling = np.nextafter(np.float32(min(self.margin, 0)), -np.inf)
        loss, margin = guesses.loss.copy(), guesses.margin.clip(max=ceiling)
        loss[chosen], margin[chosen] = decoded.loss, decoded.margin
        return Scores(loss, margin, guesses.leader, guesses.model_tokens + decoded.model_tokens)

    def _keep_best_lead(self, decoded: Scores) -> Scores:
        if decoded.margin.max() > self.margin:
            best = int(decoded.margin.argmax())
            self.margin = float(decoded.margin[best])
            # One that is far too unlikely has not been decoded after all.
            self.lead = (decoded.leads and decoded.leads[best]) or self.lead
        return decoded
