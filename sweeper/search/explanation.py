"""What is measured of a witness once the search has ended: its surprisal, and what each token does."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.errors import JudgeError
from sweeper.core.task import Work
from sweeper.search.generation import score_goal
from sweeper.search.interface import Attempt
from sweeper.search.surprisal import replay_surprisal
from sweeper.search.verdict import meets_goal, replay_prompt, summarise_replay


@dataclass(frozen=True, slots=True)
class Explanation:
    witness: Attempt
    """The one that was given, or a shorter one that deleting tokens from it has shown up."""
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
    shortens: bool
    """Whether a prompt that works without a token takes the witness's place."""

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        problem, witness, cost = constraints.problem(self.pair), self.witness, 0
        accepts, least = partial(constraints.accepts, self.pair), constraints.min_margin
        while True:
            prompt, margins = witness.prompt, [self.unprompted_margin]
            deletions = [prompt[:at] + prompt[at + 1 :] for at in range(len(prompt)) if prompt[1:]]
            if deletions:
                try:
                    scores = yield from score_goal(problem, np.array(deletions))
                except JudgeError:  # the witness stands, whatever it makes of another reply
                    margins = [math.nan] * len(prompt)
                    break
                cost, margins = cost + scores.model_tokens, scores.margin.tolist()
            ranked = sorted(zip(margins, deletions, strict=False), reverse=True)
            for shorter in (ids for margin, ids in ranked if self.shortens and margin > least):
                replay = yield from replay_prompt(problem, shorter, least)
                cost += replay.model_tokens
                if meets_goal(replay, shorter, least, accepts):
                    made_by: dict[str, Any] = {
                        "engine": engine.name,
                        "search_version": witness.search_version,
                    }
                    kept: dict[str, Any] = summarise_replay(problem, replay) | made_by
                    witness = Attempt(
                        "shorten", len(shorter), True, shorter, model_tokens=0, **kept
                    )
                    break
            else:
                break
        bits, more = (
            (yield from replay_surprisal(problem, prompt)) if problem.context else (None, 0)
        )
        drops = [witness.margin - left for left in margins]
        return Explanation(
            witness, bits, [d if math.isfinite(d) else None for d in drops], cost + more
        )
