"""Forward passes that work for any causal model in transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import masking_utils

from sweeper.core.problem import Ids, Problem
from sweeper.engines.devices import upload
from sweeper.engines.patching import patch_attributes


@dataclass(frozen=True)
class Pass:
    """The result of pushing a batch of prompts through the model."""

    logits: Tensor
    """[rows, vocabulary] For each prompt in turn, a row for each node of its problem's tree."""
    prompt_rows: list[Ids]
    """For each request [copies of its prompts, k]: where they lie in the flattened model input."""
    model_tokens: list[int]
    gradient: Callable[[Tensor], Tensor] | None = None
    """From a loss of the logits to its gradient at the input's embeddings, if that was asked for."""


def with_gradient(model: Any, forward: Callable[[], Pass]) -> Pass:
    """Run a pass so that it can be differentiated at its input's embeddings."""
    zeros: list[Tensor] = []

    def add_zeros(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        """The same zeros, as often as the model is given its input."""
        # Not to a prefix on its way into the cache, nor to an image-text model's placeholder.
        if not torch.is_grad_enabled() or output.ndim != 3:
            return output
        if not zeros:
            zeros.append(torch.zeros_like(output).requires_grad_())
        said = output.shape[1] - zeros[0].shape[1]  # below 0 for a step from the cache
        return output if said < 0 else output + nn.functional.pad(zeros[0], (0, 0, 0, said))

    def differentiate(loss: Tensor) -> Tensor:
        if not loss.requires_grad:  # a hook has cut it off from the input
            return torch.zeros_like(zeros[0])
        return torch.autograd.grad(loss, zeros[0], materialize_grads=True)[0]

    with model.get_input_embeddings().register_forward_hook(add_zeros, prepend=True):
        return replace(forward(), gradient=differentiate)


def logits_at(model: Any, ids: Tensor, rows: Tensor, **inputs: Any) -> Tensor:
    """Logits [rows, vocabulary] at some positions of the flattened `ids` [batch, length].

    The positions are picked on their way into the output layer, so whatever the model does to
    its logits afterwards (scaling, soft-capping) still happens.
    """

    def pick(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        hidden = args[0]
        return (hidden.flatten(0, 1).index_select(0, rows.to(hidden.device))[None],)

    with (
        model.get_output_embeddings().register_forward_pre_hook(pick, prepend=True),
        # transformers would wait for the card, to learn from the positions that a row is one sequence.
        patch_attributes([(masking_utils, "find_packed_sequence_indices", lambda _: None)]),
    ):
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
            branch_rows = slice(first, first := first + count)
            ids[branch_rows, : len(sequence)] = sequence
            ids[branch_rows, start : start + k] = prompts
        roots = places[top:first:count, start + k + len(problem.after) - 1]
        target_rows.append(
            (width * np.arange(count)[:, None] + problem.tree.places(roots.tolist())).ravel()
        )
        prompt_rows.append(places[top:first, start : start + k])
        costs.append(count * problem.cost(k))
    rows = upload(np.concatenate(target_rows), model.device)
    return Pass(logits_at(model, upload(ids, model.device), rows), prompt_rows, costs)
