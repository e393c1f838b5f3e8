"""Switches each idea of the fast ladder off in turn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.common import GPT2, print_header, print_row, published_rows, reach, table_parser
from sweeper.config import Job
from sweeper.engines.base import Engine, Ids, Problem, Scores
from sweeper.local import climb
from sweeper.plan import make_setting
from sweeper.scheduler import FastLadder, shortest_witness


def _without(idea: str, *methods: str, off: Any = False) -> dict[str, Any]:
    return {"params": {method: {idea: off} for method in methods}}


VARIANTS: dict[str, dict[str, Any]] = {
    "all ideas": {},
    "no bonus": _without("bonus", "refine", off=0.0),
    "no deletions": {"shortens": False},
    "no pull to the target": _without("pull", "refine", off=0.0),
    "no anchors": _without("anchors", "refine"),
    "no spending by margin": {"follows_margin": False},
    "no echoes": _without("echo", "openings", "refine"),
}


class Remembering:
    """Variants score many of the same prompts. Each is computed once, and charged every time."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: dict[tuple[Any, ...], tuple[float, float, int]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> list[Scores]:
        keys = [[(p.after, p.target, *row) for row in prompts.tolist()] for p, prompts in batch]
        new = [[i for i, key in enumerate(own) if key not in self._known] for own in keys]
        asked = [request for request, rows in enumerate(new) if rows]
        requests = [(batch[i][0], batch[i][1][new[i]]) for i in asked]
        for i, scores in zip(asked, self._engine.score(requests) if asked else [], strict=True):
            answers = zip(scores.loss, scores.margin, scores.leader, strict=True)
            self._known.update(zip((keys[i][row] for row in new[i]), answers, strict=True))
        tables = [np.array([self._known[key] for key in own]) for own in keys]
        return [
            Scores(
                table[:, 0],
                table[:, 1],
                table[:, 2],
                len(prompts) * problem.length(prompts.shape[1]),
            )
            for table, (problem, prompts) in zip(tables, batch, strict=True)
        ]


def main() -> None:
    parser = table_parser(__doc__, rows=50)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    rows = published_rows(options.table, options.rows, options.seed, tuning=True)
    pairs = [(key, tuple(x0), tuple(y)) for key, x0, y in rows["pair_id", "x0_ids", "y_ids"].rows()]
    setting = make_setting(Job(model=GPT2))
    assert isinstance(setting.ladder, FastLadder)
    engine: Any = Remembering(setting.loader(33, None)()[0])
    print_header("mean k", "tokens a pair", "against the first")
    first = None
    for name in options.only:
        ladder = replace(setting.ladder, **VARIANTS[name])
        attempts = climb(engine, setting.rules, ladder, pairs, budget=setting.budget).values()
        ks = [len(found.prompt) if (found := shortest_witness(own)) else None for own in attempts]
        cost = sum(attempt.model_tokens for own in attempts for attempt in own) / len(ks)
        first = first or cost
        mean = np.mean([k for k in ks if k is not None])
        print_row(name, reach(ks), f"{mean:.3f}", f"{cost:,.0f}", f"{cost / first:.2f}")


if __name__ == "__main__":
    main()
