"""Compression ratios by the fast ladder, against MiniPrompt's procedure and on random tokens."""

import argparse
import math
import random
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean

from benchmarks.common import print_row
from benchmarks.miniprompt import LONGEST, MiniPrompt
from sweeper.config.job_file import load_job
from sweeper.data.pair_frame import iter_pairs
from sweeper.experiments.controls import plan_random_texts
from sweeper.planning.plan import make_plan
from sweeper.search.climb import climb
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Ladder, shortest_witness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-k", type=int, default=128)
    parser.add_argument("--budgets", type=int, nargs="+", default=[None], help="those of fast")
    parser.add_argument("--controls", type=int, default=3, help="under the last of those")
    parser.add_argument("--cap", type=int, help="MiniPrompt's tokens a text; 0 leaves it out")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="after which no text starts"
    )
    options = parser.parse_args()
    job = {key: getattr(options, key) for key in ("model", "seed", "max_k")}
    job["budget"] = options.budgets[0]
    job |= {"pairs": str(options.texts), "limit": options.rows, "prompt": {"placement": "alone"}}
    plan = make_plan(load_job(job | {"bos": False, "engine": "torch"}))
    resolved, texts = plan.resolved, list(iter_pairs(plan.rows))
    random.Random(options.seed).shuffle(texts)  # so that those which time allows are a sample too
    lengths = [len(pair.target) for pair in texts[: options.controls]]
    controls = list(iter_pairs(plan_random_texts(resolved, lengths).rows)) if lengths else []
    rival: Ladder = MiniPrompt(options.max_k)
    budgets = [budget or resolved.budget.limit for budget in options.budgets]
    contests = {
        **{f"fast, budget {budget:,}": (resolved.ladder, budget, texts) for budget in budgets},
        "fast, on random tokens": (resolved.ladder, budgets[-1], controls),
        "MiniPrompt": (rival, options.cap, [] if options.cap == 0 else texts),
    }
    print_row("", (), "texts", "found", "compress", "mean ratio", "model tokens a text")
    print("|" + " --- |" * 6)
    engine, _ = resolved.make_loader(plan.longest_pair, None)()
    with closing(engine):
        for name, (ladder, budget, pairs) in contests.items():
            deadline = time.monotonic() + 60 * options.minutes
            climbed: dict[str, list[Attempt]] = {}
            for number, pair in enumerate(pairs):
                if time.monotonic() < deadline:
                    single = {f"{number:x}": pair}
                    climbed |= climb(
                        engine,
                        resolved.constraints,
                        ladder,
                        single,
                        budget=budget,
                        seed=options.seed,
                    )
            if not (pairs := pairs[: len(climbed)]):
                continue
            witnesses = [shortest_witness(attempts) for attempts in climbed.values()]
            # A miss scores as it does in MiniPrompt's paper, so that the means can be compared.
            ratios = [
                len(pair.target) / len(witness.prompt) if witness else 1 / LONGEST
                for pair, witness in zip(pairs, witnesses, strict=True)
            ]
            tokens = fmean(sum(a.model_tokens for a in tried) for tried in climbed.values())
            counts = (len(pairs), sum(map(bool, witnesses)), sum(ratio > 1 for ratio in ratios))
            print_row(name, counts, f"{fmean(ratios):.2f}", f"{tokens:,.0f}", form="d")


if __name__ == "__main__":
    main()
