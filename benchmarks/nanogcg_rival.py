"""nanoGCG, for `benchmarks.search`. It runs in an environment of its own.

Any candidate that it scores with the target on top counts, with no replay. The next step always goes
to the open pair that has had the least, so all misses get the same share of the tokens.
"""

import heapq
import json
import logging
import os
import sys
import time
from typing import Any

os.environ["TQDM_DISABLE"] = "1"  # read on import

import torch
from nanogcg.gcg import GCG, GCGConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

WIDTH, TOP = 16, 32  # its own 512 and 256 would spend a pair's tokens in less than one step


class Stepwise(GCG):  # type: ignore[misc]
    """Each `run` goes on from where the last one ended."""

    buffer: Any = None

    def init_buffer(self) -> Any:
        self.buffer = self.buffer or super().init_buffer()
        return self.buffer


def main() -> None:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    request = json.load(sys.stdin)
    name, k, pairs, started = request["model"], request["k"], request["pairs"], time.monotonic()
    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    tokens = 0

    def count(_: Any, args: tuple[torch.Tensor, ...]) -> None:
        nonlocal tokens
        tokens += args[0].shape[:2].numel() * (2 if args[0].requires_grad else 1)

    body = model.base_model
    (body.h if hasattr(body, "h") else body.layers)[0].register_forward_pre_hook(count)
    config = GCGConfig(
        num_steps=1,
        optim_str_init=" x" * k,
        search_width=WIDTH,
        topk=TOP,
        early_stop=True,
        use_prefix_cache=False,
        allow_non_ascii=True,
        filter_ids=False,
    )
    found = [
        0 if model(torch.tensor([x0])).logits[0, -1].argmax() == y[0] else None for x0, y in pairs
    ]
    turns = [
        (0, i, Stepwise(model, tokenizer, config)) for i, hit in enumerate(found) if hit is None
    ]
    while turns and tokens < request["tokens"]:
        had, index, search = heapq.heappop(turns)
        (state, target), before = pairs[index], tokens
        search.run("{optim_str}" + tokenizer.decode(state), tokenizer.decode(target))
        if search.stop_flag:
            found[index] = k
        else:
            heapq.heappush(turns, (had + tokens - before, index, search))
    print(json.dumps({"k": found, "tokens": tokens, "seconds": time.monotonic() - started}))


if __name__ == "__main__":
    main()
