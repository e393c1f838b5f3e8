"""Whole searches on random weights of 7B models' shapes. Needs only torch, transformers and NumPy."""

import argparse
import gc
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

from benchmarks.rates import count_operations, matrix_rate, seconds
from benchmarks.shapes import SHAPES, configuration
from sweeper.core.constraints import Layout, Pair, PromptConstraints
from sweeper.core.problem import Alphabet
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.hardware import GIB, Footprint
from sweeper.model.shape import measure_shape
from sweeper.search.climb import climb
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.interface import Attempt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = "bfloat16" if DEVICE == "cuda" else "float32"
_BOS = (1,)
_STATE_LENGTHS = (8, 10, 16, 22, 32)  # the paper's
_WITNESSES_CHECKED = 40
_KINDS = {
    "attention": "flash|fmha|attention|sdpa",
    "matrix products": r"gemm|nvjet|cutlass|xmma|mm$",
    "fused steps": "triton",
    "copies": "(?i)memcpy|memset",
}


class RandomModel:
    """A model with random weights, its engine, and pairs that it has not been given before."""

    def __init__(self, name: str, tiny: bool) -> None:
        config = configuration(name, tiny)
        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPE))
        self.engine, ids = TorchEngine(self.model), np.arange(config.vocab_size)
        self.calls: list[tuple[str, Sequence[Any]]] = []
        """What the last search asked of the engine."""
        self._constraints = PromptConstraints(Alphabet(ids), ids, Layout(lead=_BOS))
        self._rng = np.random.default_rng(0)
        for method in ("score", "swaps", "replay"):
            setattr(
                self.engine, method, partial(self._record, method, getattr(self.engine, method))
            )

    @torch.no_grad()
    def draw_pairs(self, count: int) -> list[Pair]:
        """Targets lie at ranks from 0 to 1,000, so that some pairs end early and others late."""
        tokens, pairs = len(self._constraints.vocabulary), []
        for share, length in zip(np.array_split(range(count), 5), _STATE_LENGTHS, strict=True):
            states = self._rng.integers(tokens, size=(max(1, len(share)), length)).tolist()
            ids = torch.tensor([[*_BOS, *state] for state in states], device=DEVICE)
            logits = self.model(ids, logits_to_keep=1, use_cache=False).logits[:, 0]
            for state, top in zip(
                states, logits.topk(min(1000, tokens)).indices.tolist(), strict=True
            ):
                pairs.append(Pair(tuple(state), (top[int(len(top) ** self._rng.random()) - 1],)))
        return [pairs[index] for index in self._rng.permutation(len(pairs))[:count]]

    def search(self, pairs: list[Pair], budget: int) -> list[list[Attempt]]:
        """All the pairs are open at once."""
        self.calls, ladder = [], FastLadder(len(self._constraints.vocabulary))
        by_id = {f"{index:x}": pair for index, pair in enumerate(pairs)}
        attempts = climb(
            self.engine, self._constraints, ladder, by_id, budget=budget, at_once=len(pairs)
        )
        return list(attempts.values())

    def check_witnesses(self, pairs: list[Pair], attempts: list[list[Attempt]]) -> int:
        """Gives some to plain `generate`, stops if one fails, and returns how many it tried."""
        witnesses = [
            (pair, attempt.prompt)
            for pair, tried in zip(pairs, attempts, strict=True)
            for attempt in tried
            if attempt.reached
        ][:_WITNESSES_CHECKED]
        for pair, prompt in witnesses:
            ids = torch.tensor([_BOS + prompt + pair.state], device=DEVICE)
            greedy = {"max_new_tokens": 1, "do_sample": False, "pad_token_id": 0}
            said = self.model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)[0, -1]
            if (int(said),) != pair.target:
                raise SystemExit(f"After {ids.tolist()}, generate says {said}, not {pair.target}.")
        return len(witnesses)

    def _record(self, method: str, answer: Callable[[Any], Any], batch: Sequence[Any]) -> Any:
        self.calls.append((method, batch))
        return answer(batch)


def where_time_goes(action: Callable[[], object]) -> list[str]:
    """Kernels that run side by side each count in full, so the shares can add up to more than 1."""
    with profile(activities=[getattr(ProfilerActivity, DEVICE.upper())]) as profiled:
        elapsed = seconds(action)
    shares: Counter[str] = Counter()
    # The profiler's own tables take minutes to build for so many kernels.
    for event in profiled.profiler.kineto_results.events():
        if event.device_type().name.lower() == DEVICE:
            shares[event.name()] += event.duration_ns() / 1e9 / elapsed
    kinds: Counter[str] = Counter()
    for name, share in shares.items():
        kinds[next((k for k, mark in _KINDS.items() if re.search(mark, name)), "other")] += share
    return [
        ", ".join(f"{kind} {share:.0%}" for kind, share in kinds.most_common()),
        *(f"    {share:4.0%} {name[:90]}" for name, share in shares.most_common(10)),
    ]


def measure(name: str, options: argparse.Namespace, best: float) -> list[str]:
    """Prints the shape's rows of the table, and returns its notes."""
    workload, budget = RandomModel(name, options.tiny), options.budget
    warm_up = seconds(lambda: workload.search(workload.draw_pairs(options.warm_up), budget))
    footprint, checked = Footprint(measure_shape(workload.model), DTYPE), 0
    estimate = footprint.per_card("torch", 1, workload.engine.batch_tokens)
    for count in options.pairs:
        pairs = workload.draw_pairs(count)
        started = time.perf_counter()
        attempts = workload.search(pairs, budget)
        elapsed = time.perf_counter() - started
        tokens = sum(attempt.model_tokens for tried in attempts for attempt in tried)
        operations = sum(count_operations(workload.model, *call) for call in workload.calls)
        peak = f"{torch.cuda.max_memory_reserved() / GIB:.1f}" if DEVICE == "cuda" else ""
        print(
            f"| {name} | {count} | {tokens / elapsed:,.0f} | {operations / elapsed / best:.0%} "
            f"| {peak} | {estimate / GIB:.1f} |",
            flush=True,
        )
        checked += workload.check_witnesses(pairs, attempts)
    notes = [f"\n{name}: warming up took {warm_up:.0f} s; {checked} witnesses hold in generate."]
    if options.profile:
        notes += where_time_goes(partial(workload.search, workload.draw_pairs(40), budget))
    return notes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:3])
    parser.add_argument("--pairs", type=int, nargs="+", default=[512, 40])
    parser.add_argument("--budget", type=int, default=2000, help="about a real pair's mean cost")
    parser.add_argument(
        "--warm-up", type=int, default=100, help="pairs that compile the fused steps"
    )
    parser.add_argument("--profile", action="store_true", help="list the kernels of 40 pairs")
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
    notes = []
    for name in options.shapes:
        notes += measure(name, options, best)
        gc.collect()
        torch.compiler.reset()
        if DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
