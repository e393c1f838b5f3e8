"""What is measured of a witness once the search has ended: its surprisal, and what each token does."""

import math
from dataclasses import dataclass

import numpy as np

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.task import Work
from sweeper.search.generation import score_goal
from sweeper.search.interface import Attempt
from sweeper.search.surprisal import replay_surprisal


@dataclass(frozen=True, slots=True)
class Explanation:
    """The fields are columns of the log."""

    prompt_surprisal: float | None
    margin_drops: list[float | None]
    """For each token, the witness's margin less that of the prompt without it."""
    analysis_tokens: int


@dataclass(frozen=True, slots=True)
class ExplainTask:
    """Its work returns an `Explanation`."""

    key: str
    pair: Pair
    witness: Attempt
    unprompted_margin: float

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        problem, prompt = constraints.problem(self.pair), self.witness.prompt
        bits, cost, margins = None, 0, [self.unprompted_margin]
        if problem.context:
            bits, cost = yield from replay_surprisal(problem, prompt)
        if prompt[1:]:
            shorter = [prompt[:place] + prompt[place + 1 :] for place in range(len(prompt))]
            scores = yield from score_goal(problem, np.array(shorter))
            cost, margins = cost + scores.model_tokens, scores.margin.tolist()
        drops = [self.witness.margin - left for left in margins]
        return Explanation(bits, [drop if math.isfinite(drop) else None for drop in drops], cost)
