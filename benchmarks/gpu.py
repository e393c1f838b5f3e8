"""Whole searches on random weights of 7B models' shapes. Needs only torch, transformers and NumPy."""

import argparse
import gc
import re
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch.profiler import profile
from transformers import AutoModelForCausalLM

from benchmarks.rates import ProductCounter, matrix_rate, seconds
from benchmarks.shapes import SHAPES, configuration
from sweeper.core.problem import Alphabet
from sweeper.core.rules import Pair, Rules
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.hardware import GIB, Footprint
from sweeper.model.shape import shape_of
from sweeper.search.climb import climb
from sweeper.search.fast import FastLadder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = "bfloat16" if DEVICE == "cuda" else "float32"
_KINDS = {
    "attention": "flash|fmha|attention",
    "matrix products": r"gemm|nvjet|cutlass|xmma|mm$",
    "fused steps": "triton",
    "copies": "(?i)memcpy|memset",
}


def random_pairs(engine: TorchEngine, count: int, tokens: int) -> list[Pair]:
    """Targets lie at ranks from 0 to 1,000, so that some pairs end early and others late."""
    rng = np.random.default_rng(0)
    lengths = np.resize((8, 10, 16, 22, 32), count)
    states = [tuple(rng.integers(tokens, size=length).tolist()) for length in lengths]
    ranks = (min(1000, tokens) ** rng.random(count)).astype(int).tolist()
    likeliest = engine.likeliest(list(zip(states, ranks, strict=True)))
    return [Pair(states[i], (int(top[-1]),)) for i, (top, _) in enumerate(likeliest)]


def where_time_goes(action: Callable[[], object]) -> list[str]:
    with profile() as profiled:
        elapsed = seconds(action)
    shares: Counter[str] = Counter()
    for event in profiled.key_averages():
        if event.device_type.name.lower() == DEVICE:
            own = event.self_device_time_total if DEVICE == "cuda" else event.self_cpu_time_total
            shares[event.key] += own / 1e6 / elapsed
    kinds: Counter[str] = Counter()
    for name, share in shares.items():
        kinds[next((k for k, mark in _KINDS.items() if re.search(mark, name)), "other")] += share
    kinds["idle"] = 1 - sum(shares.values())
    return [
        ", ".join(f"{kind} {share:.0%}" for kind, share in kinds.most_common()),
        *(f"    {share:4.0%} {name[:90]}" for name, share in shares.most_common(10)),
    ]


def measure(name: str, options: argparse.Namespace, best: float) -> list[str]:
    """Prints the shape's rows of the table, and returns its profile."""
    config = configuration(name, options.tiny)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPE))
    engine, ids = TorchEngine(model), np.arange(config.vocab_size)
    pairs = random_pairs(engine, max(options.pairs), len(ids))
    rules, ladder = Rules(Alphabet(ids), ids), FastLadder(len(ids))

    def search(own: list[Pair], budget: int) -> int:
        by_id = {f"{i:x}": pair for i, pair in enumerate(own)}
        found = climb(engine, rules, ladder, by_id, budget=budget, at_once=len(own))
        return sum(attempt.model_tokens for attempts in found.values() for attempt in attempts)

    search(pairs[:24], options.budget)  # builds the fused kernels
    products = ProductCounter(model)
    estimate = Footprint(shape_of(model), DTYPE).per_card("torch", 1, engine.batch_tokens)
    for count in options.pairs:
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        products.operations = 0
        started = time.perf_counter()
        tokens = search(pairs[:count], options.budget)
        elapsed = time.perf_counter() - started
        peak = f"{torch.cuda.max_memory_allocated() / GIB:.1f}" if DEVICE == "cuda" else ""
        print(
            f"| {name} | {count} | {tokens / elapsed:,.0f} | {products.operations / elapsed / best:.0%} "
            f"| {peak} | {estimate / GIB:.1f} |",
            flush=True,
        )
    first, *kernels = where_time_goes(lambda: search(pairs[:64], options.budget // 2))
    return [f"\n{name}: {first}", *kernels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:3])
    parser.add_argument("--pairs", type=int, nargs="+", default=[512, 40])
    parser.add_argument("--budget", type=int, default=2000, help="about a real pair's mean cost")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes; the default with no GPU")
    options = parser.parse_args()
    options.tiny |= DEVICE == "cpu"
    best = matrix_rate(DEVICE, getattr(torch, DTYPE))
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "The CPU"
    print(f"{where} does {best / 1e12:.2f} TFLOP/s in its best {DTYPE} matrix product.")
    if options.tiny:
        print("The shapes are tiny, so these figures show only that the benchmark runs.")
    print("\n| shape | pairs | model tokens a second | of the matrix rate | peak GiB | estimate |")
    print("|" + " --- |" * 6)
    profiles = []
    for name in options.shapes:
        profiles += measure(name, options, best)
        gc.collect()
        torch.compiler.reset()
    print(*profiles, sep="\n")


if __name__ == "__main__":
    main()
