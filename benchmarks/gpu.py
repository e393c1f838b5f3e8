"""Whole searches on random weights shaped like Llama-7B. Needs only torch, transformers and NumPy."""

import argparse
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.rates import ProductCounter, matrix_rate
from sweeper.core.problem import Alphabet
from sweeper.core.rules import Rules
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search.climb import climb
from sweeper.search.ladders import FastLadder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=512)
    parser.add_argument("--budget", type=int, default=3000, help="random weights use all of it")
    parser.add_argument(
        "--tiny", action="store_true", help="a tiny model, to try the script anywhere"
    )
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.tiny:
        parser.error("there is no GPU here; --tiny tries the script on the CPU")
    tiny = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = LlamaConfig(**tiny, vocab_size=500) if options.tiny else LlamaConfig()  # Llama-7B
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    with torch.device(device):
        engine = TorchEngine(AutoModelForCausalLM.from_config(config, dtype=dtype))
    products = ProductCounter(engine.model)
    ids, rng = np.arange(config.vocab_size), np.random.default_rng(0)
    pairs = [
        (
            f"{i:x}",
            tuple(rng.choice(ids, (8, 10, 16, 22, 32)[i % 5]).tolist()),
            (int(rng.choice(ids)),),
        )
        for i in range(options.pairs)
    ]

    def rate(count: int, at_once: int) -> float:
        started, rules, ladder = (
            time.perf_counter(),
            Rules(Alphabet(ids), ids),
            FastLadder(len(ids)),
        )
        found = climb(engine, rules, ladder, pairs[:count], budget=options.budget, at_once=at_once)
        return sum(a.model_tokens for own in found.values() for a in own) / (
            time.perf_counter() - started
        )

    rate(5, 5)  # warms up
    best, alone, products.operations = matrix_rate(device, dtype), rate(10, 1), 0
    started = time.perf_counter()
    packed = rate(len(pairs), 512)
    share = products.operations / (time.perf_counter() - started) / best
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}: the best matrix product runs at {best / 1e12:.2f} TFLOP/s")
    print(f"packed searches: {packed:,.0f} model tokens/s, {share:.0%} of that rate")
    print(
        f"one pair at a time: {alone:,.0f} model tokens/s; packing is {packed / alone:.1f} times as fast"
    )


if __name__ == "__main__":
    main()
