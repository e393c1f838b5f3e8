"""The processes that share one model. Each makes the same calls, on its own part of the weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional


class ProcessGroup:
    """The ranks of a tensor-parallel model. With a size of 1, every method leaves things as they are."""

    def __init__(self, rank: int = 0, size: int = 1, on_devices: Any = None) -> None:
        """`on_devices` is the process group for tensors, where the default one will not do."""
        self.rank, self.size, self._on_devices = rank, size, on_devices
        self._was_told = False
        self._entered: tuple[Tensor, Tensor] | None = None

    def span(self, total: int) -> slice:
        """This rank's part of a dimension."""
        each = -(-total // self.size)
        return slice(min(total, self.rank * each), min(total, (self.rank + 1) * each))

    def sum(self, part: Tensor) -> Tensor:
        """All-reduce in place. Each part's gradient is that of the sum, so autograd need not know."""
        if self.size > 1:
            part = part.contiguous()
            # A rank that has run out of memory will never come to this sum. Asking first, on the
            # host, keeps the others from waiting for it, and makes no card wait.
            if self._any(False):
                self._was_told = True
                raise torch.OutOfMemoryError("another rank is out of memory")
            dist.all_reduce(part.detach(), group=self._on_devices)
        return part

    def enter(self, whole: Tensor) -> Tensor:
        """Marks where the ranks part ways, so that their gradients are summed on the way back."""
        if not whole.requires_grad:
            return whole
        if self._entered is None or self._entered[0] is not whole:  # q, k and v share one sum
            self._entered = (whole, whole.view_as(whole))
            self._entered[1].register_hook(lambda gradient: self.sum(gradient.clone()))
        return self._entered[1]

    def gather(self, part: Tensor, total: int) -> Tensor:
        """Join the ranks' spans of the last dimension."""
        span = self.span(total)
        return (
            part
            if self.size == 1
            else self.sum(functional.pad(part, (span.start, total - span.stop)))
        )

    def look_up(self, lookup: Callable[[Tensor], Tensor], total: int, ids: Tensor) -> Tensor:
        """Rows of a table that is shared out. `lookup` gives those of this rank's part."""
        if self.size == 1:
            return lookup(ids)
        span = self.span(total)
        rows = lookup((ids - span.start).clamp(0, span.stop - span.start - 1))
        return self.sum(rows.masked_fill_(((ids < span.start) | (ids >= span.stop))[..., None], 0))

    def end_call(self, out_of_memory: bool) -> bool:
        """Whether any rank ran out of memory in the call that has just ended."""
        told, self._was_told, self._entered = self._was_told, False, None
        return told or (self._any(out_of_memory) if self.size > 1 else out_of_memory)

    @staticmethod
    def _any(flag: bool) -> bool:
        flags = torch.tensor([int(flag)], device="cpu")
        dist.all_reduce(flags)
        return bool(flags)
