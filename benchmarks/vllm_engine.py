"""Measures the weights that a vLLM replica holds, and vLLM's speed against torch's on them."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from benchmarks.rates import race
from sweeper.core.goal import Goal
from sweeper.core.problem import Alphabet, Ids, Problem
from sweeper.engines.torch_engine import TorchEngine
from sweeper.engines.vllm.engine import VllmEngine
from sweeper.model.hardware import Footprint
from sweeper.model.loading import EngineLoader
from sweeper.model.pretrained import inspect_model
from sweeper.model.source import ModelSource

_PROMPT_TOKENS, _STATE_TOKENS = 4, 8


def count_weight_bytes(engine: VllmEngine) -> int:
    """Count the memory under the parameters of both libraries' models, each block once."""
    (vllm_weights,) = engine.llm.apply_model(lambda model: list(model.parameters()))
    storages = (weight.untyped_storage() for weight in (*vllm_weights, *engine.model.parameters()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def send_request(
    method: Callable[[Sequence[tuple[Problem, Ids]]], Sequence[Any]],
    alphabet: Alphabet,
    count: int,
    goal: Goal,
) -> None:
    """Give it a new pair with so many prompts, which differ as a search's swaps do."""
    rng = np.random.default_rng()
    *state, target = rng.choice(alphabet.ids, _STATE_TOKENS + 1).tolist()
    prompts = np.tile(rng.choice(alphabet.ids, _PROMPT_TOKENS), (count, 1))
    places = rng.integers(_PROMPT_TOKENS, size=count)
    prompts[np.arange(count), places] = rng.choice(alphabet.ids, count)
    list(method([(Problem((), tuple(state), (target,), alphabet, goal=goal), prompts)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 8, 64], help="of a request")
    parser.add_argument("--free-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    facts = inspect_model(ModelSource(options.model))
    dtype, longest = facts.dtype("auto"), _PROMPT_TOKENS + _STATE_TOKENS + options.free_tokens
    engine, description = EngineLoader(facts, dtype, "vllm", "auto", 1, longest)()
    assert isinstance(engine, VllmEngine)
    with closing(engine):
        copies = count_weight_bytes(engine) / Footprint(facts.shape, dtype).weights
        print(f"{options.model}, {description}. It holds the weights {copies:.2f} times.\n")
        plain, alphabet = TorchEngine(engine.model), Alphabet(np.arange(facts.shape.embedding_rows))
        work = {f"scoring {n} prompts": ("score_bulk", n, Goal()) for n in options.prompts}
        decoding = Goal(within=options.free_tokens)
        work[f"decoding {options.free_tokens} tokens after 8 prompts"] = ("decode", 8, decoding)
        print("| a request | vLLM's speed, against torch's |\n| --- | --- |")
        for name, (method, count, goal) in work.items():
            actions = {
                side.name: partial(send_request, getattr(side, method), alphabet, count, goal)
                for side in (engine, plain)
            }
            times = race(actions, options.rounds)
            print(f"| {name} | {times['torch'] / times['vllm']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
