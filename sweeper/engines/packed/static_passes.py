"""Packed passes as CUDA graphs. A row is padded to one of a few lengths, each with its own graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.problem import Ids
from sweeper.engines.devices import upload
from sweeper.engines.graphs import Buffers, GraphPool
from sweeper.engines.packed.packing import Packing
from sweeper.engines.passes import InputGradient

MOST_TOKENS = 2048
"""A longer row keeps the card busy for as long as the host needs to launch it."""
_MOST_TARGETS = 1024
_PLAN_SIZE = 1 << 19

Forward = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From a row's ids, positions and target rows, and the attention kernel's plan, to logits."""


class PackedGraphs:
    """A shape runs kernel by kernel the first time, which compiles all, and is captured the second."""

    def __init__(self, model: Any, forward: Forward) -> None:
        self._model, self._forward = model, forward
        self._pool, self._buffers = GraphPool(), Buffers(model.device)
        self._passes: dict[tuple[int, int, bool], _StaticPass] = {}
        self._can_capture = True

    def takes(self, packing: Packing, plan: Ids) -> bool:
        return (
            self._can_capture
            and len(packing.ids) < MOST_TOKENS
            and len(packing.target_rows) <= _MOST_TARGETS
            and len(plan) <= _PLAN_SIZE
        )

    def run(
        self, packing: Packing, plan: Ids, differentiable: bool
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The logits, and a function from a loss of theirs to its gradient at the row's embeddings."""
        # The spare targets lie on a spare token, where they add nothing to a real one's gradient.
        tokens = _padded_length(len(packing.ids) + 1)
        targets = 1 << (max(len(packing.target_rows), tokens // 16, 32) - 1).bit_length()
        if static := self._passes.get(shape := (tokens, targets, differentiable)):
            self._can_capture = static.capture(self._pool)
        else:
            static = _StaticPass(self._model, self._forward, self._buffers, *shape)
        static.load(packing, plan)
        logits = static.forward()[: len(packing.target_rows)].clone()
        self._passes[shape] = static

        def backward(loss: Tensor) -> Tensor:
            return static.backward(torch.autograd.grad(loss, logits)[0])

        return logits.requires_grad_(differentiable), backward


def _padded_length(tokens: int) -> int:
    step = 64 if tokens <= 256 else max(128, 1 << (tokens.bit_length() - 4))
    return -(-tokens // step) * step


class _StaticPass:
    """A pass of one shape, whose inputs and results stay at the same addresses."""

    def __init__(
        self,
        model: Any,
        forward: Forward,
        buffers: Buffers,
        tokens: int,
        targets: int,
        differentiable: bool,
    ) -> None:
        self._model, self._run_model, self._buffers = model, forward, buffers
        self._sizes = [tokens, tokens, targets, _PLAN_SIZE]
        self._inputs = buffers.view("inputs", (sum(self._sizes),), torch.int64)
        self._steps: list[Callable[[], object]] = [self._compute_logits]
        self._steps += [self._compute_gradient] if differentiable else []
        self._differentiable, self._is_captured = differentiable, False
        self._pending: list[Callable[[Tensor], Tensor]] = []

    def capture(self, pool: GraphPool) -> bool:
        """Whether it now runs as graphs."""
        if not self._is_captured:
            graphs = [graph for step in self._steps if (graph := pool.capture(step))]
            if len(graphs) == len(self._steps):
                self._steps, self._is_captured = graphs, True
        return self._is_captured

    def load(self, packing: Packing, plan: Ids) -> None:
        tokens, _, targets, _ = self._sizes
        inputs = np.zeros(2 * tokens + targets + len(plan), dtype=np.int64)
        ids, positions, rows, rest = np.split(inputs, np.cumsum(self._sizes[:-1]))
        ids[: len(packing.ids)], positions[: len(packing.ids)] = packing.ids, packing.positions
        rows[:], rest[:] = tokens - 1, plan
        rows[: len(packing.target_rows)] = packing.target_rows
        self._inputs[: len(inputs)] = upload(inputs, self._inputs.device)

    def forward(self) -> Tensor:
        self._steps[0]()
        return self._logits

    def backward(self, d_logits: Tensor) -> Tensor:
        # The logits have been copied, so their buffer can bring their gradient in.
        self._logits[: len(d_logits)] = d_logits
        self._steps[1]()
        return self._gradient

    def _compute_logits(self) -> None:
        run = partial(self._run_model, *self._inputs.split(self._sizes))
        if self._differentiable:
            with InputGradient(self._model) as watched:
                logits = run()
            self._pending = [partial(watched.through, logits)]
        else:
            logits = run()
        self._logits = self._buffers.view("logits", logits.shape, logits.dtype)
        self._logits.copy_(logits.detach())

    def _compute_gradient(self) -> None:
        gradient = self._pending.pop()(self._logits)
        self._gradient = self._buffers.view("gradient", gradient.shape, gradient.dtype)
        self._gradient.copy_(gradient)
