"""The packed path against the general one, for each family; and what each of two ranks holds."""

import argparse
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.rates import race
from sweeper.core.problem import Alphabet, Ids, Problem
from sweeper.engines.families import FAMILIES
from sweeper.engines.tensor_parallel.engine import TensorParallelEngine
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.loading import EngineLoader
from sweeper.model.pretrained import inspect_model
from sweeper.model.source import ModelSource

TOKENS = 8192
_WHERE_KNOWN = {
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 1024,
    **dict.fromkeys(("num_experts", "num_local_experts"), 8),
    "num_experts_per_tok": 2,
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 512),
    "vocab_size_per_layer_input": TOKENS,
}


def small_model(family: str, layers: int) -> Any:
    """The family's own kinds of layer and options, at one size for all."""
    defaults = AutoConfig.for_model(family).to_dict()
    sizes = {key: size for key, size in _WHERE_KNOWN.items() if defaults.get(key) is not None}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = AutoConfig.for_model(
        family,
        **sizes,
        hidden_size=384,
        num_attention_heads=6,
        num_hidden_layers=layers,
        vocab_size=TOKENS,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def mixed_batch() -> list[tuple[Problem, Ids]]:
    """One state of each of the paper's lengths, with 8 candidates that share no beginnings."""
    rng, alphabet = np.random.default_rng(0), Alphabet(np.arange(TOKENS))
    return [
        (
            Problem((), tuple(rng.integers(TOKENS, size=length).tolist()), (1,), alphabet),
            rng.integers(TOKENS, size=(8, 3)),
        )
        for length in (8, 10, 16, 22, 32)
    ]


def gain(family: str, layers: int) -> float:
    model, batch = small_model(family, layers), mixed_batch()
    packed, general = TorchEngine(model), TorchEngine(model, fast_path=False)
    if not packed.uses_fast_path:
        return float("nan")
    times = race({"packed": lambda: packed.score(batch), "general": lambda: general.score(batch)})
    return times["general"] / times["packed"]


def largest_share(model: str) -> float:
    facts = inspect_model(ModelSource(model))
    engine = TensorParallelEngine(
        EngineLoader(facts, "bfloat16", "torch", "cpu", 2, 64).shard, [None] * 2
    )
    held: int = max(engine.ask_each("weight_bytes"))
    engine.close()
    return held / (2 * facts.shape.parameters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    alone = [family for family in FAMILIES if "_vl_" not in family]  # these are Qwen's layers again
    parser.add_argument("--families", nargs="*", choices=alone, default=alone)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--split", nargs="*", default=["EleutherAI/pythia-160m"], metavar="MODEL")
    options = parser.parse_args()
    print("| family | times as fast as the general path |\n| --- | --- |")
    for family in options.families:
        print(f"| {family} | {gain(family, options.layers):.2f} |", flush=True)
    for model in options.split:
        print(f"Each of two ranks holds at most {largest_share(model):.1%} of {model}.")


if __name__ == "__main__":
    main()
