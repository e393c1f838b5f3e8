"""nanoGCG, for `benchmarks.search`. It runs in an environment of its own.

Any candidate that it scores with the target on top counts, with no replay. The pairs that need a
prompt share the tokens equally, and what a hit leaves goes to the pairs after it.
"""

import json
import logging
import sys
import time
from typing import Any

import torch
from nanogcg.gcg import GCG, GCGConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

WIDTH = 16


def main() -> None:
    logging.disable(logging.INFO)
    request = json.load(sys.stdin)
    k, started = request["k"], time.monotonic()
    model = AutoModelForCausalLM.from_pretrained(request["model"]).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(request["model"], clean_up_tokenization_spaces=False)
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    tokens = 0

    def count(_: Any, args: tuple[torch.Tensor, ...]) -> None:
        nonlocal tokens
        tokens += args[0].shape[:2].numel() * (2 if args[0].requires_grad else 1)

    body = model.base_model
    (body.h if hasattr(body, "h") else body.layers)[0].register_forward_pre_hook(count)
    pairs = request["pairs"]
    found = [
        0 if model(torch.tensor([x0])).logits[0, -1].argmax() == y[0] else None for x0, y in pairs
    ]
    unreached = [index for index, length in enumerate(found) if length is None]
    for done, index in enumerate(unreached):
        state, target = pairs[index]
        allowance = (request["tokens"] - tokens) / (len(unreached) - done)
        steps = round(allowance / ((WIDTH + 2) * (len(state) + k + 1)))
        config = GCGConfig(
            num_steps=max(1, steps),
            optim_str_init=" x" * k,
            search_width=WIDTH,
            topk=WIDTH,
            early_stop=True,
            use_prefix_cache=False,
            allow_non_ascii=True,
            filter_ids=False,
            seed=0,
            verbosity="ERROR",
        )
        search = GCG(model, tokenizer, config)
        search.run("{optim_str}" + tokenizer.decode(state), tokenizer.decode(target))
        found[index] = k if search.stop_flag else None
    print(json.dumps({"k": found, "tokens": tokens, "seconds": time.monotonic() - started}))


if __name__ == "__main__":
    main()
