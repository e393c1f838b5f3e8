"""Measures the host's time for a model token, in whole searches on a model that costs nothing.

The searches run on a Llama of one layer and width 8, in batches of a GPU's size. A model of 32
layers would add arithmetic, which a card does, and calls, which the host makes however few the
rows. To count only the calls, each batch is cut down to a few tokens for each class of length in
it, and given to models of 32 layers and of one. The difference is added to the searches' time,
which still holds the arithmetic of one layer and of the losses.

All times are those of the processor, on one thread and in float32. They leave out what only a GPU
adds: launching kernels, pinning memory, and the replays that half precision runs one at a time.
"""

import argparse
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sweeper.core.constraints import Layout, Pair, PromptConstraints
from sweeper.core.problem import Alphabet
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search.climb import climb
from sweeper.search.fast_ladder import FastLadder

LAYERS = 32
CASES = {1024: (1024, 1000), 40: (80, 2000), 1: (5, 2000)}
"""By the pairs open at once: how many are searched in all, and the budget of each."""

_VOCABULARY = 256
_STATE_LENGTHS = (8, 10, 16, 22, 32)
_LENGTH_CLASS = 1.35  # as attention groups its sequences, with calls of its own for each group

Batch = tuple[str, list[Any]]
"""A method of the engine, and the requests that it was given."""


@dataclass(frozen=True)
class HostTime:
    model_tokens: int
    batches: int
    search_seconds: float
    """For the whole searches, on one layer."""
    layer_seconds: float
    """What the other layers add."""


def make_engine(layers: int) -> TorchEngine:
    """Make an engine on the CPU that asks for its batches as one on a GPU does."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": _VOCABULARY}
    config = AutoConfig.for_model("llama", num_hidden_layers=layers, num_attention_heads=1, **sizes)
    engine = TorchEngine(AutoModelForCausalLM.from_config(config))
    engine.batch_tokens, engine.least_batch_tokens, engine.batches_in_flight = 8192, 1024, 2
    return engine


def make_pairs(count: int) -> dict[str, Pair]:
    rng, pairs = np.random.default_rng(0), {}
    for number, length in enumerate(np.resize(_STATE_LENGTHS, count)):
        *state, target = rng.integers(_VOCABULARY, size=length + 1).tolist()
        pairs[f"{number:x}"] = Pair(tuple(state), (target,))
    return pairs


def thin_out(method: str, requests: Sequence[Any]) -> list[Any]:
    """Keep the fewest rows for which a layer makes as many calls as for all the requests."""
    if method not in ("score", "swaps"):
        return [requests[0]]  # on a GPU, replays of all these lengths share a pass
    lengths = sorted({len(request[0].tail) + request[1].shape[-1] for request in requests})
    problem, prompts, *top = requests[0]
    prompt = prompts[:1, :1] if method == "score" else prompts[:1]
    kept, longest, length = [], 0.0, 0
    for real_length in lengths:
        if real_length > longest:  # it begins a class, and so does the short one in its place
            longest, length = _LENGTH_CLASS * real_length, int(_LENGTH_CLASS * length) + 1
            kept.append((replace(problem, after=(0,) * (length - 1)), prompt, *top))
    return kept


def measure_host(at_once: int, pairs: int, budget: int) -> HostTime:
    """Search so many pairs, and time the host."""
    engine, batches = make_engine(1), list[Batch]()
    ids = np.arange(_VOCABULARY)
    constraints = PromptConstraints(Alphabet(ids), ids, Layout(lead=(1,)), separators=(2, 3, 4))
    search = partial(climb, engine, constraints, FastLadder(_VOCABULARY), budget=budget)
    search(make_pairs(1))  # what is done only once does not count

    def record(method: str, answer: Callable[[Any], Any], requests: list[Any]) -> Any:
        batches.append((method, thin_out(method, requests)))
        return answer(requests)

    for method in ("score", "swaps", "replay", "replay_alone"):
        setattr(engine, method, partial(record, method, getattr(engine, method)))
    gc.collect()
    chosen, start = make_pairs(pairs), time.process_time()
    attempts = search(chosen, at_once=at_once)
    search_seconds = time.process_time() - start
    tokens = sum(attempt.model_tokens for climbed in attempts.values() for attempt in climbed)
    deep, shallow = (_time_batches(make_engine(depth), batches) for depth in (LAYERS, 1))
    return HostTime(tokens, len(batches), search_seconds, deep - shallow)


def _time_batches(engine: TorchEngine, batches: Sequence[Batch]) -> float:
    gc.collect()
    start = time.process_time()
    for method, requests in batches:
        list(getattr(engine, method)(requests))
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--open", type=int, nargs="+", choices=CASES, default=list(CASES))
    cases = parser.parse_args().open
    torch.set_num_threads(1)
    print("| pairs open | tokens | batches | µs a token: one layer | the other layers | in all |")
    print("| --- " * 6 + "|")
    for at_once in cases:
        host = measure_host(at_once, *CASES[at_once])
        parts = (host.search_seconds, host.layer_seconds)
        times = [f"{1e6 * part / host.model_tokens:.1f}" for part in (*parts, sum(parts))]
        cells = (f"{at_once:,}", f"{host.model_tokens:,}", f"{host.batches:,}", *times)
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
