"""Compression ratios by the fast ladder, against MiniPrompt's procedure and on random tokens."""

import argparse
from contextlib import closing
from pathlib import Path
from statistics import fmean

from benchmarks.common import print_row
from benchmarks.miniprompt import LONGEST, MiniPrompt
from sweeper.job.jobfile import load_job
from sweeper.pairs.frame import pairs_in
from sweeper.planning.plan import make_plan
from sweeper.search.climb import climb
from sweeper.search.ladders import Ladder, shortest_witness
from sweeper.work.controls import random_texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-k", type=int, default=128)
    parser.add_argument("--budget", type=int)
    parser.add_argument("--controls", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200, help="MiniPrompt's; 0 leaves it out")
    options = parser.parse_args()
    job = {key: getattr(options, key) for key in ("model", "seed", "max_k", "budget")}
    job |= {"pairs": str(options.texts), "limit": options.rows, "prompt": {"placement": "alone"}}
    plan = make_plan(load_job(job | {"bos": False, "engine": "torch"}))
    setting, texts = plan.setting, list(pairs_in(plan.rows))
    lengths = [len(pair.target) for pair in texts[: options.controls]]
    controls = list(pairs_in(random_texts(setting, lengths).rows)) if lengths else []
    rival: Ladder = MiniPrompt(options.max_k, options.steps)
    contests = {
        "fast": (setting.ladder, setting.budget, texts),
        "fast, on random tokens": (setting.ladder, setting.budget, controls),
        f"MiniPrompt, {options.steps} steps": (rival, None, texts if options.steps else []),
    }
    print_row("", (), "texts", "found", "compress", "mean ratio", "model tokens a text")
    print("|" + " --- |" * 6)
    engine, _ = setting.loader(plan.longest_pair, None)()
    with closing(engine):
        for name, (ladder, budget, pairs) in contests.items():
            if not pairs:
                continue
            keyed = {f"{number:x}": pair for number, pair in enumerate(pairs)}
            found = climb(engine, setting.rules, ladder, keyed, budget=budget, seed=options.seed)
            witnesses = [shortest_witness(attempts) for attempts in found.values()]
            # A miss scores as it does in MiniPrompt's paper, so that the means can be compared.
            ratios = [
                len(pair.target) / len(witness.prompt) if witness else 1 / LONGEST
                for pair, witness in zip(pairs, witnesses, strict=True)
            ]
            tokens = fmean(sum(one.model_tokens for one in own) for own in found.values())
            counts = (len(pairs), sum(map(bool, witnesses)), sum(ratio > 1 for ratio in ratios))
            print_row(name, counts, f"{fmean(ratios):.2f}", f"{tokens:,.0f}", form="d")


if __name__ == "__main__":
    main()
