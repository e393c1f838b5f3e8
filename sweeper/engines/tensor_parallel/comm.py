"""The processes that share one model. Each makes the same calls, on its own part of the weights."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LOGGED_SUMS = 1 << 14  # far more than a host can queue ahead of its card


class CollectiveLog:
    """What each rank has begun, in memory that they share, so that reading it blocks nobody."""

    _RECORD = np.dtype(
        [("sums", "i8"), ("ended", "i8"), ("failed", "i8"), ("sizes", "i8", (_LOGGED_SUMS, 2))]
    )

    def __init__(self, rendezvous: Path | None, ranks: int) -> None:
        records = np.zeros(ranks, self._RECORD)
        if rendezvous is not None:
            records = np.asarray(np.memmap(rendezvous.with_suffix(".log"), self._RECORD, "r+"))
        self.sums, self.sizes = records["sums"], records["sizes"]
        """[ranks] How many sums it has begun, and the last ones' lengths and dtypes."""
        self.ended, self.failed = records["ended"], records["failed"]
        """[ranks] The last call that it has left, and the last in which it ran out of memory."""

    @classmethod
    def create(cls, rendezvous: Path, ranks: int) -> None:
        np.zeros(ranks, cls._RECORD).tofile(rendezvous.with_suffix(".log"))


class ProcessGroup:
    """The ranks of a tensor-parallel model. With a size of 1, every method leaves things as they are."""

    def __init__(
        self, rank: int = 0, size: int = 1, on_devices: Any = None, rendezvous: Path | None = None
    ) -> None:
        """`on_devices` is the process group for tensors, where the default one will not do."""
        self.rank, self.size, self.rendezvous = rank, size, rendezvous
        self.padding = 1
        """A dimension is shared out as if it were padded to a multiple of this."""
        self._on_devices, self._log, self._call = on_devices, CollectiveLog(rendezvous, size), 1
        self._entered: tuple[Tensor, Tensor] | None = None
        self._deferred: Tensor | None = None

    def span(self, total: int) -> slice:
        """This rank's part of a dimension."""
        each = -(-(total + -total % self.padding) // self.size)
        return slice(min(total, self.rank * each), min(total, (self.rank + 1) * each))

    def sum(self, part: Tensor) -> Tensor:
        """All-reduce in place. Each part's gradient is that of the sum, so autograd need not know."""
        if self.size > 1:
            self._check_others()
            part = part.contiguous() if self._deferred is None else part + self._deferred
            self._deferred = None
            self._all_reduce(part.detach())
        return part

    def meet(self, device: torch.device) -> None:
        """Wait for all ranks, and raise if one has run out of memory in this call."""
        if self.size > 1:
            self.sum(torch.zeros(1, device=device)).item()
            self._check_others()  # one that has failed says so before it joins that sum

    def defer(self, part: Tensor) -> Tensor:
        """Leave a part to the next sum, and return the zeros that stand for it meanwhile."""
        self._deferred = part
        return torch.zeros_like(part)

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
        self._entered = self._deferred = None
        if self.size == 1:
            return out_of_memory
        if out_of_memory:
            self._log.failed[self.rank] = self._call
        self._log.ended[self.rank] = self._call
        if out_of_memory:
            self._join_unfinished_sums()
        self._call += 1
        flags = torch.tensor([int(out_of_memory)], device="cpu")
        dist.all_reduce(flags)
        return bool(flags)

    def _check_others(self) -> None:
        if self._log.failed.max() == self._call:
            raise torch.OutOfMemoryError("another rank is out of memory")

    def _all_reduce(self, tensor: Tensor) -> None:
        log, rank = self._log, self.rank
        log.sizes[rank, log.sums[rank] % _LOGGED_SUMS] = tensor.numel(), _DTYPES.index(tensor.dtype)
        log.sums[rank] += 1
        dist.all_reduce(tensor, group=self._on_devices)

    def _join_unfinished_sums(self) -> None:
        """Add zeros to the sums that other ranks began before they heard of a failure."""
        log, device = self._log, "cpu" if self._on_devices is None else "cuda"
        while True:
            all_ended, begun, leader = (
                log.ended.min() == self._call,
                log.sums[self.rank],
                log.sums.argmax(),
            )
            if log.sums[leader] > begun:
                length, dtype = log.sizes[leader, begun % _LOGGED_SUMS].tolist()
                self._all_reduce(torch.zeros(length, dtype=_DTYPES[dtype], device=device))
            elif all_ended:
                return
            else:
                time.sleep(0.001)
