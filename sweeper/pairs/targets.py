"""Targets other than the corpus's own: by the model's ranking, or at random."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from sweeper.core.batching import Call, Work
from sweeper.core.engine import Engine
from sweeper.core.problem import Ids, Tokens
from sweeper.core.rules import Rules
from sweeper.store.columns import IDS


@dataclass(frozen=True, slots=True)
class RankTask:
    """Its work returns a state's targets."""

    key: Tokens
    count: int
    spread: bool
    """Evenly spaced from the likeliest token to the least likely, rather than the top ones."""

    def work(self, engine: Engine, rules: Rules) -> Work:
        sequence = rules.layout.render(self.key, ())
        ranking, logits = yield Call.likeliest(sequence, 1 << 30)
        if np.isnan(logits).any():
            raise FloatingPointError("the model's output is not finite; try a wider --dtype")
        ranking = ranking[np.isin(ranking, rules.vocabulary)]
        last = len(ranking) - 1 if self.spread else self.count - 1
        return ranking[np.linspace(0, last, self.count).round().astype(int)].tolist()


def with_room_for_targets(states: pl.DataFrame, count: int) -> pl.DataFrame:
    """So many rows for each state, whose y_ids are null until they are ranked."""
    return states[np.arange(states.height).repeat(count)].with_columns(y_ids=pl.lit(None, IDS))


def with_ranked_targets(
    rows: pl.DataFrame, count: int, ranked: Mapping[Tokens, list[int]]
) -> pl.DataFrame:
    targets = [
        target or [ranked[tuple(state)][row % count]]
        for row, state, target in rows["row", "x0_ids", "y_ids"].iter_rows()
    ]
    return rows.with_columns(y_ids=pl.Series(targets, dtype=IDS))


def with_uniform_targets(
    states: pl.DataFrame, count: int, vocabulary: Ids, seed: int
) -> pl.DataFrame:
    rng = np.random.default_rng([seed, 0, 1])
    targets = [rng.choice(vocabulary, count, replace=False).tolist() for _ in range(states.height)]
    rows = states.with_columns(y_ids=pl.Series(targets, dtype=IDS)).explode("y_ids")
    return rows.with_columns(y_ids=pl.concat_list("y_ids"))
