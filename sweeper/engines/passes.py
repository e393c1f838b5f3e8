"""Forward passes that work for any causal model in transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from sweeper.core.problem import Ids, Problem
from sweeper.engines.devices import upload


@dataclass(frozen=True)
class Pass:
    """The result of pushing a batch of prompts through the model."""

    logits: Tensor
    """[rows, vocabulary] For each prompt in turn, a row for each node of its problem's tree."""
    prompt_rows: list[Ids]
    """For each request [copies of its prompts, k]: where they lie in the flattened model input."""
    model_tokens: list[int]
    reads: object = None
    """Cached tensors that must live until the device has finished the pass."""


def logits_at(model: Any, ids: Tensor, rows: Tensor, **inputs: Any) -> Tensor:
    """Logits [rows, vocabulary] at some positions of the flattened `ids` [batch, length].

    The positions are picked on their way into the output layer, so whatever the model does to
    its logits afterwards (scaling, soft-capping) still happens.
    """

    def pick(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        hidden = args[0]
        return (hidden.flatten(0, 1)[rows.to(hidden.device)][None],)

    with model.get_output_embeddings().register_forward_pre_hook(pick, prepend=True):
        logits: Tensor = model(input_ids=ids, use_cache=False, **inputs).logits[0]
    return logits


def padded_pass(model: Any, batch: Sequence[tuple[Problem, Ids]]) -> Pass:
    """Pad on the right, where a causal model cannot see it: no mask or position ids needed."""
    width = max(problem.length(prompts.shape[1]) for problem, prompts in batch)
    height = sum(len(prompts) * len(problem.tree.branches) for problem, prompts in batch)
    ids, places = np.zeros((height, width), np.int64), np.arange(height * width).reshape(height, -1)
    target_rows, prompt_rows, costs = [], [], []
    first = 0
    for problem, prompts in batch:
        (count, k), start, top = prompts.shape, len(problem.before), first
        for sequence in problem.sequences([0] * k):
            own = slice(first, first := first + count)
            ids[own, : len(sequence)] = sequence
            ids[own, start : start + k] = prompts
        roots = places[top:first:count, start + k + len(problem.after) - 1]
        target_rows.append(
            (width * np.arange(count)[:, None] + problem.tree.places(roots.tolist())).ravel()
        )
        prompt_rows.append(places[top:first, start : start + k])
        costs.append(count * problem.cost(k))
    rows = upload(np.concatenate(target_rows), model.device)
    return Pass(logits_at(model, upload(ids, model.device), rows), prompt_rows, costs)
