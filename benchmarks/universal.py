"""One prompt for many states, against GCG that takes the mean gradient over all of them."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

from actors.executor import RayExecutor
from benchmarks.common import GPT2, print_row
from sweeper.core.problem import Ids, Problem
from sweeper.data.pair_frame import PAIR_FIELDS, iter_pairs
from sweeper.engines.torch_engine import TorchEngine
from sweeper.experiments.base import run_experiment
from sweeper.experiments.universal import UniversalExperiment
from sweeper.planning.request import make_request
from sweeper.planning.resolved_job import resolve_job

_TOP = 128


def mean_gradient_gcg(
    engine: TorchEngine, problems: Sequence[Problem], prompt: Ids, width: int, seed: int
) -> Iterator[tuple[Ids, int]]:
    """After each step, the best prompt so far and the model tokens so far."""
    rng, allowed, k = np.random.default_rng(seed), problems[0].allowed(), len(prompt)
    best, least, spent = prompt, np.inf, 0
    while True:
        gradients = engine.token_gradients([(problem, prompt) for problem in problems])
        total = gradients.reshape(len(problems), k, -1).sum(axis=0)
        top = allowed[np.argsort(total[:, allowed], axis=1)[:, :_TOP]]
        places, candidates = rng.integers(k, size=width), np.tile(prompt, (width, 1))
        candidates[np.arange(width), places] = top[places, rng.integers(top.shape[1], size=width)]
        scores = [engine.score([(problem, candidates)])[0] for problem in problems]
        spent += sum(scored.model_tokens for scored in scores) // width * (width + 2)
        losses = np.mean([scored.loss for scored in scores], axis=0)
        prompt = candidates[losses.argmin()]
        if losses.min() < least:
            best, least = prompt, losses.min()
        yield best, spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--y", default=" green")
    parser.add_argument("--states", type=int, default=100)
    parser.add_argument("--placement", choices=("after", "before"), default="after")
    parser.add_argument("--k", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=int)
    parser.add_argument("--widths", type=int, nargs="*", default=[8, 32], help="GCG's")
    parser.add_argument("--cap", type=float, default=5, help="GCG's tokens, as a multiple of ours")
    options = parser.parse_args()
    job = {key: getattr(options, key) for key in ("model", "seed", "budget")} | {
        "pairs": {"corpus": str(options.corpus), "states": options.states, "y": options.y},
        "prompt": {"placement": options.placement},
        "max_k": options.k,
        "bos": False,
        "engine": "torch",
    }
    with tempfile.TemporaryDirectory() as scratch, RayExecutor() as executor:
        request = make_request(job, {"out": scratch})
        search = run_experiment(UniversalExperiment(request), executor)
        findings, rows = search.summarise(), search.stored.pairs("held_out", *PAIR_FIELDS)
    print_row("% reached", (), "searched", "held out", "model tokens", "prompt")
    print("|" + " --- |" * 5)
    for point in findings["prompts"]:
        shares = [100 * point[name] for name in ("searched", "held_out")]
        tokens = f"{findings['model_tokens']:,}" if point["k"] == options.k else ""
        print_row(f"universal, k ≤ {point['k']}", shares, tokens, repr(point["prompt"]))

    resolved = resolve_job(request.job)
    searched, held_out = (
        [
            resolved.constraints.problem(pair)
            for pair in iter_pairs(rows.filter(pl.col("held_out") == side))
        ]
        for side in (False, True)
    )
    engine, _ = resolved.make_loader(
        max(problem.length(0) for problem in searched + held_out), None
    )()
    assert isinstance(engine, TorchEngine)

    def share(problems: Sequence[Problem], prompt: Ids) -> float:
        replays = engine.replay([(problem, tuple(prompt.tolist())) for problem in problems])
        return float(
            np.mean([replay.margin > resolved.constraints.min_margin for replay in replays])
        )

    def report(name: str, prompt: Ids, spent: int) -> None:
        shares = [100 * share(problems, prompt) for problems in (searched, held_out)]
        print_row(name, shares, f"{spent:,}", repr(resolved.vocabulary.decode(prompt.tolist())))

    with closing(engine):
        report("the target, repeated", echo := np.resize(searched[0].target, options.k), 0)
        for width in options.widths:
            # It may stop as soon as it does as well on the held-out pairs, and pays nothing to look.
            for prompt, spent in mean_gradient_gcg(engine, searched, echo, width, options.seed):
                is_level = share(held_out, prompt) >= findings["prompts"][-1]["held_out"]
                if is_level or spent >= options.cap * findings["model_tokens"]:
                    break
            report(f"GCG, width {width}", prompt, spent)


if __name__ == "__main__":
    main()
