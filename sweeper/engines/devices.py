"""Moving arrays to and from a device without making either side wait for the other."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Any, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Queue a copy to the host. The function that is returned waits for it."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return host.numpy().copy()  # so that the pinned memory is used again

    return wait


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, cuBLAS and the CUDA runtime have no error type for it.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and bool(re.search("can't allocate memory|ALLOC_FAILED|out of memory", str(error)))
    )


class Lanes:
    """Queues of work on a model's devices. Batches in different lanes do not wait for each other.

    One card needs one lane, with a second batch queued while the host reads the first. A model that
    is split by layers gets a lane for each batch in flight, so that every card has one to work on.
    """

    def __init__(self, model: Any) -> None:
        devices = list(dict.fromkeys(weight.device for weight in model.parameters()))
        self.batches_in_flight = 1 if devices[0].type == "cpu" else len(devices) + 1
        self._cards = [device for device in devices if device.type == "cuda"]
        self._count = self.batches_in_flight if len(self._cards) > 1 else 1
        self._lanes = cycle(
            [[torch.cuda.Stream(card) for card in self._cards] for _ in range(self._count)]
        )

    @contextmanager
    def next(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stream in next(self._lanes):
                stack.enter_context(torch.cuda.stream(stream))
            yield

    def share(self) -> None:
        """Finish what the current lane has made, where another may read it."""
        for card in self._cards if self._count > 1 else ():
            torch.cuda.current_stream(card).synchronize()

    def finish(self) -> None:
        for card in self._cards:
            torch.cuda.synchronize(card)
