"""Compares the searches for universal prompts and memorised texts with published ones."""

import math
import random
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.common import GPT2, CommandLine, open_work_folder, print_header, print_row
from benchmarks.rivals import MINIPROMPT_LONGEST, MiniPrompt, run_mean_gradient_gcg
from sweeper import Searcher
from sweeper.config.job_file import load_job
from sweeper.core.constraints import Pair
from sweeper.core.problem import Ids, Problem
from sweeper.data.pair_frame import PAIR_FIELDS, iter_pairs
from sweeper.engines.torch_engine import TorchEngine
from sweeper.experiments.controls import plan_random_texts
from sweeper.planning.planner import make_plan
from sweeper.planning.resolved_job import resolve_job
from sweeper.search.bank import count_bank_tokens
from sweeper.search.climb import add_bank, climb
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Ladder, shortest_witness, uses_bank
from sweeper.store.folder import open_folder
from sweeper.store.reader import read_run


def compare_universal(
    *,
    corpus: Path,
    model: str,
    y: str,
    states: int,
    placement: str,
    k: int,
    seed: int,
    budget: int | None,
    widths: Sequence[int],
    cap: float,
) -> None:
    """Find one prompt for many states, and compare it with GCG on their mean gradient."""
    job = {"model": model, "seed": seed, "budget": budget, "max_k": k, "bos": False}
    job |= {"engine": "torch", "prompt": {"placement": placement}}
    job |= {"pairs": {"corpus": str(corpus), "states": states, "y": y}}
    with open_work_folder() as folder, Searcher(**job) as searcher:
        ours = searcher.universal(out=folder)
        stored = read_run(open_folder(str(folder)))
        assert stored is not None
        rows = stored.pairs("held_out", *PAIR_FIELDS)
    print_header("% reached", "searched", "held out", "tokens", "prompt")
    for best in ours["prompts"]:
        shares = [f"{100 * (share or 0):.1f}" for share in (best["searched"], best["held_out"])]
        tokens = f"{ours['model_tokens']:,}" if best["k"] == k else ""
        print_row(f"universal, k ≤ {best['k']}", *shares, tokens, repr(best["prompt"]))

    resolved = resolve_job(load_job(job))
    searched, held_out = (
        [resolved.constraints.problem(pair) for pair in iter_pairs(rows.filter(held_out=side))]
        for side in (False, True)
    )
    longest = max(problem.length(0) for problem in searched + held_out)
    engine, _ = resolved.make_loader(longest, None)()
    assert isinstance(engine, TorchEngine)

    def measure_reach(problems: Sequence[Problem], prompt: Ids) -> float:
        replays = engine.replay([(problem, tuple(prompt.tolist())) for problem in problems])
        return fmean(replay.margin > resolved.constraints.min_margin for replay in replays)

    def print_rival(name: str, prompt: Ids, spent: int) -> None:
        shares = [f"{100 * measure_reach(side, prompt):.1f}" for side in (searched, held_out)]
        print_row(name, *shares, f"{spent:,}", repr(resolved.vocabulary.decode(prompt.tolist())))

    with closing(engine):
        print_rival("the target, repeated", echo := np.resize(searched[0].target, k), 0)
        for width in widths:
            # It may stop as soon as it does as well on the held-out pairs, and pays nothing to look.
            for prompt, spent in run_mean_gradient_gcg(engine, searched, echo, width, seed):
                is_level = measure_reach(held_out, prompt) >= (ours["prompts"][-1]["held_out"] or 0)
                if is_level or spent >= cap * ours["model_tokens"]:
                    break
            print_rival(f"GCG, width {width}", prompt, spent)


def compare_memorisation(
    *,
    texts: Path,
    model: str,
    rows: int,
    seed: int,
    max_k: int,
    budgets: Sequence[int | None],
    controls: int,
    cap: int | None,
    minutes: float,
) -> None:
    """Compare the default search's compression ratios with MiniPrompt's, and on random tokens."""
    job = {"model": model, "seed": seed, "max_k": max_k, "budget": budgets[0], "bos": False}
    job |= {"engine": "torch", "pairs": str(texts), "limit": rows, "prompt": {"placement": "alone"}}
    plan = make_plan(load_job(job))
    resolved, real_texts = plan.resolved, list(iter_pairs(plan.rows))
    # So that the texts for which there is time are a sample too.
    random.Random(seed).shuffle(real_texts)
    lengths = [len(pair.target) for pair in real_texts[:controls]]
    random_texts = list(iter_pairs(plan_random_texts(resolved, lengths).rows)) if lengths else []
    engine, _ = resolved.make_loader(plan.longest_pair, None)()
    constraints = resolved.constraints

    def measure(name: str, ladder: Ladder, budget: int | None, pairs: Sequence[Pair]) -> None:
        nonlocal constraints
        deadline, ratios, costs = time.monotonic() + 60 * minutes, [], []
        if pairs and uses_bank(ladder, budget) and constraints.alphabet.bank is None:
            constraints = add_bank(engine, constraints)
        bank_tokens = uses_bank(ladder, budget) * count_bank_tokens(len(constraints.alphabet.ids))
        for number, pair in enumerate(pairs):
            if time.monotonic() >= deadline:
                break
            by_id = {f"{number:x}": pair}
            (attempts,) = climb(
                engine, constraints, ladder, by_id, budget=budget, seed=seed
            ).values()
            ratios.append(_compute_ratio(pair, attempts))
            costs.append(sum(attempt.model_tokens for attempt in attempts))
        if ratios:
            compressed = sum(ratio > 1 for ratio in ratios)
            cost = (sum(costs) + bank_tokens) / len(costs)
            print_row(name, len(ratios), compressed, f"{fmean(ratios):.2f}", f"{cost:,.0f}")

    print_header("", "texts", "compress", "mean ratio", "tokens a text")
    with closing(engine):
        limits = [budget or resolved.budget.limit for budget in budgets]
        for limit in limits:
            measure(f"fast, budget {limit:,}", resolved.ladder, limit, real_texts)
        measure("fast, on random tokens", resolved.ladder, limits[-1], random_texts)
        if cap != 0:
            measure("MiniPrompt", MiniPrompt(max_k), cap, real_texts)


def _compute_ratio(pair: Pair, attempts: Sequence[Attempt]) -> float:
    """Divide the text's tokens by its prompt's. A miss scores as it does in MiniPrompt's paper."""
    witness = shortest_witness(attempts)
    return len(pair.target) / len(witness.prompt) if witness else 1 / MINIPROMPT_LONGEST


def main() -> None:
    commands = CommandLine(__doc__)

    universal = commands.add("universal", compare_universal)
    universal.add_argument("corpus", type=Path)
    universal.add_argument("--model", default=GPT2)
    universal.add_argument("--y", default=" green")
    universal.add_argument("--states", type=int, default=100)
    universal.add_argument("--placement", choices=("after", "before"), default="after")
    universal.add_argument("--k", type=int, default=4)
    universal.add_argument("--seed", type=int, default=0)
    universal.add_argument("--budget", type=int)
    universal.add_argument("--widths", type=int, nargs="*", default=[8], help="GCG's")
    universal.add_argument("--cap", type=float, default=5, help="GCG's tokens, over ours")

    memorisation = commands.add("memorisation", compare_memorisation)
    memorisation.add_argument("texts", type=Path)
    memorisation.add_argument("--model", default="EleutherAI/pythia-160m")
    memorisation.add_argument("--rows", type=int, default=20)
    memorisation.add_argument("--seed", type=int, default=0)
    memorisation.add_argument("--max-k", type=int, default=128)
    memorisation.add_argument("--budgets", type=int, nargs="+", default=[None], help="for fast")
    memorisation.add_argument("--controls", type=int, default=3, help="at the last of those")
    memorisation.add_argument("--cap", type=int, help="MiniPrompt's tokens a text; 0 leaves it out")
    memorisation.add_argument(
        "--minutes", type=float, default=math.inf, help="after which a row starts no more texts"
    )

    commands.run()


if __name__ == "__main__":
    main()
