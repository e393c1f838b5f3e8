"""Spares decoding: candidates are scored after what the model last wrote, and only the best decoded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sweeper.core.engine import Scores
from sweeper.core.problem import Ids, Problem, Tokens
from sweeper.search.generation import Scoring
from sweeper.search.interface import Attempt

DECODED_SHARE = 1 / 6
"""Of a request's prompts, the most that are decoded."""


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
        guesses = yield from guess(self.problem.having_said(self.lead), prompts)
        ranked = np.argsort(-guesses.margin, kind="stable")
        chosen = ranked[: math.ceil(DECODED_SHARE * len(prompts))]
        chosen = chosen[guesses.margin[chosen] > min(self.margin, 0)]
        decoded = (yield from decode(prompts[chosen])) if len(chosen) else None
        if decoded and decoded.margin.max() > self.margin:
            best = int(decoded.margin.argmax())
            self.margin = float(decoded.margin[best])
            # One that is far too unlikely has not been decoded after all.
            self.lead = (decoded.leads and decoded.leads[best]) or self.lead
        ceiling = np.nextafter(np.float32(min(self.margin, 0)), -np.inf)
        scores = Scores(guesses.loss.copy(), guesses.margin.clip(max=ceiling), guesses.leader, 0)
        if decoded:
            scores.loss[chosen], scores.margin[chosen] = decoded.loss, decoded.margin
        cost = guesses.model_tokens + (decoded.model_tokens if decoded else 0)
        return replace(scores, model_tokens=cost)
