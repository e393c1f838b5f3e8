"""The plain passes that a verdict rests on. They use none of the fast path's shortcuts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.engine import Replay
from sweeper.core.problem import Problem, Tokens
from sweeper.engines.devices import download, upload
from sweeper.engines.families import stable_positions
from sweeper.engines.judging import Judge
from sweeper.engines.passes import logits_at
from sweeper.engines.shortcuts import replaced

_PROJECTION_ROWS = 16384  # bounds the float32 copy of a half-precision output layer
_MOST_PADDING = {"cpu": 0.25}  # tokens for each real one: on a CPU, another pass costs little
_MOST_PADDING_ELSEWHERE = 4.0


def replayed(model: Any, batch: Sequence[tuple[Problem, Tokens]]) -> Callable[[], Iterator[Replay]]:
    """The function that is returned waits for the verdicts."""
    lasts = [len(branch) + 1 for problem, _ in batch for branch in problem.tree.branches]
    starts = iter(np.cumsum([0, *lasts]).tolist())
    rows = [one.tree.places([next(starts) for _ in one.tree.branches]) for one, _ in batch]
    both = last_logits(
        model, [ids for one, prompt in batch for ids in one.sequences(prompt)], lasts
    )
    wanted, requests = upload(np.concatenate(rows), both[0].device), [(one, 1) for one, _ in batch]
    exact, native = (Judge(logits[wanted], requests) for logits in both)
    table, as_generated = exact.table(), native.table()[1]
    # A tie or a loss in the model's own dtype is what the user's `generate` would meet.
    table[1] = torch.where(as_generated > 0, table[1], table[1].minimum(as_generated))
    numbers = download(
        torch.cat([table.flatten(), exact.ranks(), exact.scales(), native.tops.float()])
    )

    def answers() -> Iterator[Replay]:
        columns, tops = np.split(numbers(), [7 * len(batch)])
        own_tops = np.split(tops, np.cumsum(list(map(len, rows))))
        for index, (problem, prompt) in enumerate(batch):
            loss, margin, _, matched, probability, rank, scale = columns[
                index :: len(batch)
            ].tolist()
            said, cost = problem.tree.walk(own_tops[index].tolist()), problem.cost(len(prompt))
            yield Replay(loss, margin, int(rank), cost, probability, int(matched), said, scale)

    return answers


def last_logits(
    model: Any, sequences: Sequence[Sequence[int]], lasts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The logits [rows, vocabulary] of each sequence's last so many positions, twice.

    The first are projected in float32. The second are in the model's dtype, as `generate` has them.
    """
    passes = _passes(model, [len(sequence) for sequence in sequences])
    both = [_one_pass(model, [(sequences[i], lasts[i]) for i in own]) for own in passes]
    owners = np.concatenate([np.repeat(own, [lasts[i] for i in own]) for own in passes])
    back = upload(np.argsort(owners, kind="stable"), both[0][0].device)
    exact, native = (torch.cat(parts)[back] for parts in zip(*both, strict=True))
    return exact, native


def _passes(model: Any, lengths: Sequence[int]) -> list[list[int]]:
    """Which sequences share a pass, each with its longest first."""
    stable = stable_positions(model.config)
    most = 1 + _MOST_PADDING.get(model.device.type, _MOST_PADDING_ELSEWHERE)
    passes: list[list[int]] = []
    width = real = 0
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        real += lengths[index]
        would_change = stable is not None and width > max(stable, lengths[index])
        if not passes or would_change or width * (len(passes[-1]) + 1) > most * real:
            passes.append([])
            width = real = lengths[index]
        passes[-1].append(index)
    return passes


def _one_pass(model: Any, requests: Sequence[tuple[Sequence[int], int]]) -> tuple[Tensor, Tensor]:
    """Pads on the right, where a causal model cannot see it."""
    width = len(requests[0][0])
    # With its own first token, so that a sequence meets no token that it does not hold.
    ids = np.array([[*own, *[own[0]] * (width - len(own))] for own, _ in requests], dtype=np.int64)
    places = [
        i * width + np.arange(len(own) - last, len(own)) for i, (own, last) in enumerate(requests)
    ]
    inputs = [upload(array, model.device) for array in (ids, np.concatenate(places))]
    head = model.get_output_embeddings()
    if head.weight.dtype == torch.float32 or any(head.children()):  # an adapter wraps it
        logits = logits_at(model, *inputs).float()
        return logits, logits
    with _layers_run_once(model):
        native = logits_at(model, *inputs)
        with head.register_forward_hook(_project_in_float32, prepend=True):
            return logits_at(model, *inputs), native


@contextmanager
def _layers_run_once(model: Any) -> Iterator[None]:
    """A second call then repeats only the output layer, and what the model does to its logits."""
    forward, outputs = model.base_model.forward, list[Any]()

    def remembering(*args: Any, **kwargs: Any) -> Any:
        if not outputs:
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    with replaced([(model.base_model, "forward", remembering)]):
        yield


def _project_in_float32(head: Any, args: tuple[Tensor, ...], _: Tensor) -> Tensor:
    hidden = args[0].to(head.weight.device, torch.float32)
    parts = [hidden @ rows.float().T for rows in head.weight.split(_PROJECTION_ROWS)]
    logits = torch.cat(parts, dim=-1)
    return logits if getattr(head, "bias", None) is None else logits + head.bias.float()
