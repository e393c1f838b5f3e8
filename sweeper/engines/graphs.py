"""Records a pass's kernels as a CUDA graph, which the host can then launch in one call.

Launching them one by one takes the host several times as long as a small batch takes the card.
"""

import gc
import logging
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sweeper.core.errors import first_line
from sweeper.engines.devices import is_out_of_memory
from sweeper.engines.families import find_family, has_experts

log = logging.getLogger(__name__)

DEVICES = {"cuda"}


def suits_graphs(model: Any) -> bool:
    """Whether the model is whole on one card, and runs the same kernels on any input of one shape."""
    is_on_one_card = len({weight.device for weight in model.parameters()}) == 1
    return (
        model.device.type in DEVICES
        and is_on_one_card
        and find_family(model) is not None
        and not has_experts(model)
        # accelerate may be moving weights in and out, and a quantiser may launch on any stream.
        and not any(hasattr(module, "_hf_hook") for module in model.modules())
        and not getattr(model, "is_quantized", False)
    )


class GraphPool:
    """Graphs that share their working memory, so one must finish before the next starts."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # torch cannot reuse a pool that has none

    def capture(self, action: Callable[[], object]) -> Callable[[], object] | None:
        """A function that launches the action's kernels again, or None if it waits for the card.

        The action has run before, on the current stream, so it has nothing left to compile. It is
        not run now. What it reads must stay at the same addresses.
        """
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        try:
            with ExitStack() as stack:
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                if gc.isenabled():  # freeing another graph, or pinned memory, would spoil this one
                    gc.disable()
                    stack.callback(gc.enable)
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
                stack.callback(graph.capture_end)
                # So that a wait raises before CUDA hears of it, and the capture can end cleanly.
                stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
                torch.cuda.set_sync_debug_mode("error")
                action()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            log.info("This model cannot run as a CUDA graph: %s", first_line(error))
            return None
        return graph.replay


class Buffers:
    """Tensors at fixed addresses, through which graphs take their inputs and give their results."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: dict[tuple[str, int], Tensor] = {}

    def view(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Shapes of about one size share their memory."""
        size = math.prod(shape)
        key = name, 1 << (size - 1).bit_length()
        if key not in self._blocks:
            self._blocks[key] = torch.zeros(key[1], dtype=dtype, device=self._device)
        return self._blocks[key][:size].view(shape)
