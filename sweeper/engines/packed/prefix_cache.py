"""Keeps the keys and values of the fixed tokens in front of prompts."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from sweeper.core.problem import Ids, Tokens
from sweeper.engines.devices import Lanes
from sweeper.engines.packed.attention import KeysAndValues

_CPU_BYTES = 1 << 30
_CARD_SHARE = 16  # of its whole memory: what is free differs between ranks, whose caches must not
_FIRST_TOKENS = 256
_GROWTH = 8


class PrefixCache:
    """One block of slots for each layer, so that a pass gathers its prefixes in one step.

    Prefixes take the slots in order. When they run out, the cache grows if it may, and starts anew.
    """

    def __init__(self, example: KeysAndValues, lanes: Lanes) -> None:
        """`example` shows each layer's shape, dtype and device."""
        self._example, self._lanes = example, lanes
        room = _CPU_BYTES
        if example[0][0].is_cuda:
            room = torch.cuda.get_device_properties(0).total_memory // _CARD_SHARE
        self._most_tokens = room // sum(part[0].nbytes for layer in example for part in layer)
        self.layers: KeysAndValues = []
        self._slots: dict[Tokens, Ids] = {}
        self._capacity = self._used = 0
        self.clear()

    def find(
        self, prefixes: Sequence[Tokens], compute: Callable[[Sequence[Tokens]], KeysAndValues]
    ) -> Ids:
        """The slots of the prefixes' tokens, one prefix after the other. It computes those it lacks."""
        missing = [prefix for prefix in prefixes if prefix not in self._slots]
        if self._used + sum(map(len, missing)) > self._capacity:
            missing, grown = list(prefixes), min(_GROWTH * self._capacity, self._most_tokens)
            self.clear(max(grown, sum(map(len, missing))))
        if missing:
            for blocks, computed in zip(self.layers, compute(missing), strict=True):
                for block, rows in zip(blocks, computed, strict=True):
                    block[self._used : self._used + len(rows)] = rows
            for prefix in missing:
                self._slots[prefix] = self._used + np.arange(len(prefix))
                self._used += len(prefix)
            self._lanes.share()
        return np.concatenate([np.arange(0), *(self._slots[prefix] for prefix in prefixes)])

    def clear(self, capacity: int = _FIRST_TOKENS) -> None:
        self._lanes.finish()  # a batch in flight may still be reading
        self._slots, self._used = {}, 0
        if capacity != self._capacity:
            self.layers, self._capacity = [], 0
            self.layers = [
                (
                    key.new_empty(capacity, *key.shape[1:]),
                    value.new_empty(capacity, *value.shape[1:]),
                )
                for key, value in self._example
            ]
            self._capacity = capacity
