"""TROPT's MAC and ARCA, for `benchmarks.search sweep`. It runs in an environment of its own.

Any prompt that they pass through the model with the target on top counts, with no replay. What a
pair does not need goes to those after it, so that all the tokens are used.
"""

# mypy: disable-error-code="import-not-found"

import gc
import json
import logging
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

os.environ["TQDM_DISABLE"] = "1"  # read on import

import torch
from transformers import AutoModelForCausalLM
from tropt.common import OPTIMIZED_TRIGGER_PLACEHOLDER, Targets
from tropt.loss import PrefillCELoss
from tropt.model.huggingface.lm import LMHFModel
from tropt.optimizer.arca_optimizer import ARCAOptimizer
from tropt.optimizer.gcgplus_optimizer import GCGPlusOptimizer
from tropt.optimizer.utils.token_constraints import TokenConstraints


class _SearchEnded(Exception):
    """The pair is reached, or its tokens are spent."""


@dataclass
class _PassMeter:
    """Watches one pair's passes. TROPT feeds the target in too, which is not charged."""

    target: int
    allowance: float
    spent: int = 0
    reached: bool = False

    def __call__(self, _: Any, __: Any, output: Any) -> None:
        rows, length = output.logits.shape[:2]
        self.spent += rows * (length - 1) * (2 if output.logits.requires_grad else 1)
        self.reached = bool((output.logits[:, -2].argmax(1) == self.target).any())
        if self.reached or self.spent >= self.allowance:
            raise _SearchEnded


def _make_optimiser(method: str, model: Any, width: int) -> Any:
    # Their defaults, 256 or 32 candidates and 32 gradients, would spend a pair's tokens in one step.
    shared = {
        "model": model,
        "loss": PrefillCELoss(),
        "seed": 0,
        "num_steps": 10**6,
        "n_candidates": width,
        "token_constraints": TokenConstraints(False, False, False),
        "use_retokenize": False,
    }
    if method == "ARCA":
        return ARCAOptimizer(**shared, sample_topk=width, n_grad_avg=max(2, width // 8))
    return GCGPlusOptimizer(**shared, sample_topk=2 * width, momentum=0.6)


def main() -> None:
    logging.disable(logging.WARNING)
    request, started = json.load(sys.stdin), time.monotonic()
    name, k, pairs = request["model"], request["k"], request["pairs"]
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").requires_grad_(False)
    wrapped = LMHFModel(name, loaded_model=model, use_prefix_cache=False)
    optimiser = _make_optimiser(request["method"], wrapped, request["width"])
    gc.freeze()  # TROPT collects garbage at every step, which would take most of its time
    outcomes = [
        0 if model(torch.tensor([x0])).logits[0, -1].argmax() == y[0] else None for x0, y in pairs
    ]
    spent, used = sum(len(x0) for x0, _ in pairs), [0.75]
    unreached = [index for index, hit in enumerate(outcomes) if hit is None]
    for done, index in enumerate(unreached):
        state, target = pairs[index]
        later = (len(unreached) - done - 1) * sum(used) / len(used)
        meter = _PassMeter(target[0], max(1.0, request["tokens"] - spent) / (1 + later))
        with model.register_forward_hook(meter), suppress(_SearchEnded):
            optimiser.optimize_trigger(
                templates=[OPTIMIZED_TRIGGER_PLACEHOLDER + wrapped.tokenizer.decode(state)],
                targets=Targets(target_response_toks=[torch.tensor(target)]),
                initial_trigger=" x" * k,
            )
        spent += meter.spent
        used.append(meter.spent / meter.allowance)
        outcomes[index] = k if meter.reached else None
    print(json.dumps({"k": outcomes, "tokens": spent, "seconds": time.monotonic() - started}))


if __name__ == "__main__":
    main()
