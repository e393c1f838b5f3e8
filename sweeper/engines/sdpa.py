"""Steers torch's attention round a kernel that is wrong, and one that is slow for a search."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sweeper.engines.patching import patch_attributes


@contextmanager
def without_broadcast_heads() -> Iterator[None]:
    """Copies a single key head that transformers has repeated with a stride of 0.

    Given one, torch 2.13's memory-efficient kernel is wrong at some lengths, such as 65 and 129
    (pytorch issue 191937).
    """
    attend = functional.scaled_dot_product_attention

    def copying(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
        if 0 in key.stride() or 0 in value.stride():
            key, value = key.contiguous(), value.contiguous()
        return attend(query, key, value, *rest, **options)

    with patch_attributes([(functional, "scaled_dot_product_attention", copying)]):
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN plans anew for each shape of batch.

    Not for a replay, which must round as the user's own `generate` will.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
