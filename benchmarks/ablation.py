"""Switches each idea of the fast ladder off in turn, on the rows that are kept for tuning."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.common import (
    counted_k,
    pairs_for,
    print_header,
    print_row,
    published_rows,
    reach,
    table_parser,
)
from benchmarks.remembering import Remembering
from sweeper.config.job import Job, Prompt
from sweeper.core.constraints import Pair
from sweeper.planning.resolved_job import resolve_job
from sweeper.search.climb import climb
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.ladders import shortest_witness


def _without(idea: str, *methods: str, off: Any = False) -> dict[str, Any]:
    return {"params": {method: {idea: off} for method in methods}}


VARIANTS: dict[str, dict[str, Any]] = {
    "half the effort": {"share": FastLadder.share / 2},  # the rate at which tokens buy length
    "no deletions": {"shortens": False},
    "no pull to the target": _without("pull", "refine", off=0.0),
    "no merged swaps": _without("merge", "refine"),
    "no second openings": _without("echo", "refine"),
    "no echoes": _without("echo", "openings", "refine"),
}


def main() -> None:
    parser = table_parser(__doc__, rows=100)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--budget", type=int)
    options = parser.parse_args()
    rows = pairs_for(
        options.model, published_rows(options.table, options.rows, options.seed, tuning=True)
    )
    known = rows["pair_id", "x0_ids", "y_ids"].rows()
    pairs = {key: Pair(tuple(x0), tuple(y)) for key, x0, y in known}
    prompt = Prompt(forbid_text=options.forbid_text)
    job = Job(model=options.model, bos=False, prompt=prompt, budget=options.budget)
    resolved = resolve_job(job)
    assert isinstance(resolved.ladder, FastLadder)
    longest = max(resolved.constraints.problem(pair).length(0) for pair in pairs.values())
    engine: Any = Remembering(resolved.make_loader(longest, None)()[0])
    print_header("tokens a pair", "change in tokens", "change in mean k")
    first = None
    for name in ["all ideas", *options.only]:
        ladder = replace(resolved.ladder, **VARIANTS.get(name, {}))
        climbed = climb(
            engine,
            resolved.constraints,
            ladder,
            pairs,
            budget=resolved.budget.limit,
            at_once=len(pairs),
        )
        attempts = [climbed[key] for key in rows["pair_id"]]
        ks = [len(best.prompt) if (best := shortest_witness(tried)) else None for tried in attempts]
        costs = np.array([sum(attempt.model_tokens for attempt in tried) for tried in attempts])
        lengths = np.array(counted_k(ks))
        if first is None:
            first, changes = (costs, lengths), ["", ""]
        else:
            changes = [_change(costs - first[0], ",.0f"), _change(lengths - first[1], ".2f")]
        print_row(name, reach(ks), f"{costs.mean():,.0f}", *changes)


def _change(differences: NDArray[np.int64], form: str) -> str:
    """The mean over pairs, with its standard error."""
    error = differences.std(ddof=1) / np.sqrt(len(differences))
    return f"{differences.mean():+{form}} ± {error:{form}}"


if __name__ == "__main__":
    main()
