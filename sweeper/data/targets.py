"""Chooses targets other than the corpus's own: by the model's ranking, or at random."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sweeper.core.constraints import PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.problem import Ids, Tokens
from sweeper.core.task import Call, Work
from sweeper.store.columns import IDS


@dataclass(frozen=True, slots=True)
class RankTask:
    """A task that picks a state's targets from the model's ranking of the next token."""

    key: Tokens
    """The whole input."""
    count: int
    spread: bool
    """Evenly spaced from the likeliest token to the least likely, rather than the top ones."""

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        ranking, logits = yield Call.likeliest(self.key, 1 << 30)
        if np.isnan(logits).any():
            raise FloatingPointError("the model's output is not finite; try a wider --dtype")
        ranking = ranking[np.isin(ranking, constraints.vocabulary)]
        last = len(ranking) - 1 if self.spread else self.count - 1
        return ranking[np.linspace(0, last, self.count).round().astype(int)].tolist()


def uniform_targets(rows: NDArray[np.uint32], count: int, vocabulary: Ids, seed: int) -> pl.Series:
    """Draw `count` distinct tokens for each state, and return those of the ascending `rows`."""
    rng, states = np.random.default_rng([seed, 0, 1]), rows // count
    bounds = np.searchsorted(states, np.arange(states[-1] + 2))
    kept = [
        rng.choice(vocabulary, count, replace=False)[rows[start:end] % count]
        for start, end in pairwise(bounds)
    ]
    return pl.Series(np.concatenate(kept)[:, None]).cast(IDS)
