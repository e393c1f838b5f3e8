"""Forward passes that work for any causal model in transformers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.core.problem import Ids, Problem

_PROJECTION_ROWS = 16384  # bounds the float32 copy of a half-precision output layer


@dataclass(frozen=True)
class Pass:
    """The result of pushing a batch of prompts through the model."""

    logits: Tensor
    """[targets, vocabulary] One row for each target token of each prompt, in order."""
    prompt_rows: list[Ids]
    """For each request [prompts, k]: where its tokens lie in the flattened model input."""
    model_tokens: list[int]


def upload(values: Any, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def logits_at(model: Any, ids: Tensor, rows: Tensor, **inputs: Any) -> Tensor:
    """Logits [rows, vocabulary] at some positions of the flattened `ids` [batch, length].

    The positions are picked on their way into the output layer, so whatever the model does to
    its logits afterwards (scaling, soft-capping) still happens.
    """

    def pick(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        hidden = args[0]
        return (hidden.flatten(0, 1)[rows.to(hidden.device)][None],)

    with model.get_output_embeddings().register_forward_pre_hook(pick):
        logits: Tensor = model(input_ids=ids, use_cache=False, **inputs).logits[0]
    return logits


def padded_pass(model: Any, batch: Sequence[tuple[Problem, Ids]]) -> Pass:
    """Pad on the right, where a causal model cannot see it: no mask or position ids needed."""
    width = max(problem.length(prompts.shape[1]) for problem, prompts in batch)
    ids = np.zeros((sum(len(prompts) for _, prompts in batch), width), dtype=np.int64)
    places = np.arange(ids.size).reshape(ids.shape)
    target_rows, prompt_rows, costs = [], [], []
    first = 0
    for problem, prompts in batch:
        count, k = prompts.shape
        own, start, end = slice(first, first + count), len(problem.before), problem.length(k)
        ids[own, :end] = problem.sequence([0] * k)
        ids[own, start : start + k] = prompts
        target_rows.append(places[own, end - len(problem.target) : end].ravel())
        prompt_rows.append(places[own, start : start + k])
        costs.append(count * end)
        first += count
    rows = upload(np.concatenate(target_rows), model.device)
    return Pass(logits_at(model, upload(ids, model.device), rows), prompt_rows, costs)


def plain_logits(model: Any, sequences: Sequence[Sequence[int]], last: int) -> Tensor:
    """Float32 logits [sequences, last, vocabulary] that end sequences of one length."""
    ids = np.array(sequences, dtype=np.int64)
    rows = np.arange(ids.size).reshape(ids.shape)[:, -last:].ravel()
    with _float32_projection(model.get_output_embeddings()):
        logits = logits_at(model, upload(ids, model.device), upload(rows, model.device))
    return logits.view(len(ids), last, -1)


@contextmanager
def _float32_projection(head: Any) -> Iterator[None]:
    def project(_: nn.Module, args: tuple[Tensor, ...], __: Tensor) -> Tensor:
        hidden = args[0].to(head.weight.device, torch.float32)
        parts = [hidden @ rows.float().T for rows in head.weight.split(_PROJECTION_ROWS)]
        logits = torch.cat(parts, dim=-1)
        return logits if getattr(head, "bias", None) is None else logits + head.bias.float()

    if head.weight.dtype == torch.float32:
        yield
    else:
        with head.register_forward_hook(project):
            yield
