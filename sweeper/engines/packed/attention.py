"""Attention over one packed row, in which each token sees only its own sequence."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from sweeper.core.problem import Ids
from sweeper.engines.devices import upload
from sweeper.engines.families import SOFT_CAP, WINDOW, Family
from sweeper.engines.packed.packing import Packing

IMPLEMENTATION = "sweeper_packed"
# What models hand on to attention although it changes nothing there.
_PASSED_THROUGH = (
    "scaling",
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "logits_to_keep",
)

KeysAndValues = list[tuple[Tensor, Tensor]]
"""For each layer, two of [tokens, key heads, head size]."""

current: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


class Unsupported(Exception):
    """A layer asks for something that is not done here."""


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or not options.pop(
        "is_causal", getattr(module, "is_causal", True)
    ):
        raise Unsupported("a mask of its own")
    rows = (part[0].transpose(0, 1) for part in (query, key, value))
    return current.get()(*rows, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)


class Attention:
    """For one pass, in which each layer calls it once. It regroups the tokens by sequence and back."""

    def __init__(
        self, family: Family, cache: KeysAndValues, packing: Packing, prefix_slots: Ids
    ) -> None:
        """`cache` has the prefixes' keys and values, at `prefix_slots`."""
        self.windows: list[int | None] = []
        """That of each layer so far."""
        self.kept: KeysAndValues | None = None
        """Where this is a list, each layer adds its keys and values."""
        self._known, self._cache = {*_PASSED_THROUGH, *family.options}, cache
        (self._groups, owners), self._has_prefixes = packing.by_length, len(prefix_slots) > 0
        queries, keys = [g.queries for g in self._groups], [g.keys for g in self._groups]
        self._query_sizes, self._key_sizes = [q.size for q in queries], [k.size for k in keys]
        joined = [np.concatenate(places, axis=None) for places in (queries, keys)]
        self._arrays = [*joined, owners, prefix_slots]
        self._uploads: dict[torch.device, list[Tensor]] = {}  # a model may be split by layers
        self._masks: dict[tuple[Any, ...], list[Tensor | None]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """All three are [tokens, heads, head size], and so is the result."""
        for name in options.keys() - self._known:
            if isinstance(options[name], Tensor) or options[name]:
                raise Unsupported(name)
        if self.kept is not None:
            self.kept.append((key, value))
        self.windows.append(options.get(WINDOW))
        if (device := query.device) not in self._uploads:
            self._uploads[device] = [upload(array, device) for array in self._arrays]
        query_places, key_places, owners, slots = self._uploads[device]
        if self._has_prefixes:
            cached_keys, cached_values = self._cache[len(self.windows) - 1]
            key = torch.cat([key, cached_keys.index_select(0, slots)])
            value = torch.cat([value, cached_values.index_select(0, slots)])
        cap, scale = options.get(SOFT_CAP), options.get("scaling")
        groups = zip(
            self._regroup(query, query_places, self._query_sizes),
            self._regroup(key, key_places, self._key_sizes),
            self._regroup(value, key_places, self._key_sizes),
            self._make_masks(options.get(WINDOW), bool(cap), query),
            strict=True,
        )
        outputs = [_attend_within(*group, scale, cap) for group in groups]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.index_select(0, owners)

    def _regroup(self, rows: Tensor, places: Tensor, sizes: list[int]) -> list[Tensor]:
        """For each group, [sequences, heads, length, head size]."""
        picked, (_, heads, size) = rows.index_select(0, places), rows.shape
        parts = picked.split_with_sizes(sizes) if len(sizes) > 1 else [picked]
        return [
            part.view(len(group.prefixes), -1, heads, size).transpose(1, 2)
            for part, group in zip(parts, self._groups, strict=True)
        ]

    def _make_masks(self, window: int | None, always: bool, like: Tensor) -> list[Tensor | None]:
        """For each group, what is added to its scores. torch would convert booleans in every layer."""
        if (key := (window, always, like.device, like.dtype)) not in self._masks:
            visible = (group.mask(window, always) for group in self._groups)
            seen, hidden = like.new_zeros(()), like.new_full((), -torch.inf)
            self._masks[key] = [
                None if mask is None else torch.where(upload(mask, like.device), seen, hidden)
                for mask in visible
            ]
        return self._masks[key]


def _attend_within(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None, cap: float | None
) -> Tensor:
    """From [sequences, heads, length, head size] to [tokens, heads, head size]."""
    repeats = query.shape[1] // key.shape[1]
    # Only flash attention shares keys among heads, and it takes neither a mask nor float32.
    shares = repeats > 1 and mask is None and (query.is_cpu or query.dtype != torch.float32)
    if repeats > 1 and not shares:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if cap:
        scores, scale = query @ key.transpose(2, 3), scale or query.shape[-1] ** -0.5
        capped = (scores * (scale / cap)).tanh() * cap
        weights = capped.masked_fill(mask < 0, -torch.inf).softmax(-1, torch.float32)
        output = weights.to(scores.dtype) @ value
    else:
        output = functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=shares,
        )
    return output.transpose(1, 2).flatten(0, 1)
