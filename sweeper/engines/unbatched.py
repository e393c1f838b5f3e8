"""The logits that `generate` has for one input alone, on which every verdict rests."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.problem import Tokens
from sweeper.engines.devices import upload
from sweeper.engines.generate import generate_logits

_PROJECTION_ROWS = 16384  # bounds the float32 copy of a half-precision output layer


def decode_unbatched(
    model: Any, ids: Tokens, forced: Tokens, steps: int, is_hooked: bool
) -> Tensor:
    """After `ids`, make the model say `forced` and then go on. Returns [2, steps, vocabulary].

    The first logits are from the output layer in float32, and the second as `generate` has them.
    """
    head, states = model.get_output_embeddings(), list[Tensor]()
    with head.register_forward_hook(lambda _, args, __: states.append(args[0][0, -1].clone())):
        native = generate_logits(model, [ids], [forced], steps)[0]
    return torch.stack([_redo_in_float32(model, states, native, is_hooked), native])


def _redo_in_float32(model: Any, states: list[Tensor], native: Tensor, is_hooked: bool) -> Tensor:
    head = model.get_output_embeddings()
    if not _can_project(head):
        return native
    # The last calls are the steps': a pass that resets the rotations has one on either side.
    spare = (len(states) - len(native)) // 2
    projected = _project_in_float32(head, states[spare:][: len(native)])
    step = torch.finfo(model.dtype).eps
    if projected.shape == native.shape and projected.to(native).allclose(native, step, step):
        return projected.to(native)
    if is_hooked:  # what a hook did to the logits cannot be done again outside `generate`
        return native
    # The model caps, scales or gathers its logits: have it do the same to these.
    with head.register_forward_hook(lambda *_: projected[None], prepend=True):
        token = upload(np.zeros((1, 1), np.int64), model.device)
        finished: Tensor = model(input_ids=token, use_cache=False).logits[0]
    return finished.to(native)


def _can_project(head: Any) -> bool:
    """Whether the output layer is in half precision, with no adapter around it."""
    return head.weight.dtype != torch.float32 and not any(head.children())


def _project_in_float32(head: Any, states: list[Tensor]) -> Tensor:
    hidden = torch.stack(states).to(head.weight.device)
    if hidden.is_cuda and hidden.dtype == head.weight.dtype:  # with no copy of the weights
        logits = torch.mm(hidden, head.weight.T, out_dtype=torch.float32)
    else:
        parts = [hidden.float() @ rows.float().T for rows in head.weight.split(_PROJECTION_ROWS)]
        logits = torch.cat(parts, dim=-1)
    return logits if getattr(head, "bias", None) is None else logits + head.bias.float()
