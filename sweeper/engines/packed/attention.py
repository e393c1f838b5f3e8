"""Attention over one packed row, in which each token sees only its own sequence."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from sweeper.core.problem import Ids
from sweeper.engines.devices import upload
from sweeper.engines.families import SOFT_CAP, WINDOW, Family
from sweeper.engines.packed.packing import LengthGroup, Packing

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
        (self._groups, self._owners), self._slots = packing.by_length, prefix_slots
        self._uploads: dict[tuple[int, torch.device], Tensor] = {}
        self._masks: dict[tuple[Any, ...], Tensor | None] = {}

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
        layer = len(self.windows) - 1
        if len(self._slots):
            key, value = (
                torch.cat([rows, cached.index_select(0, self._beside(rows, self._slots))])
                for rows, cached in zip((key, value), self._cache[layer], strict=True)
            )
        outputs = [self._within(group, query, key, value, options) for group in self._groups]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.index_select(0, self._beside(joined, self._owners))

    def _within(
        self, group: LengthGroup, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        cap, scale = options.get(SOFT_CAP), options.get("scaling")
        mask = self._mask(group, options.get(WINDOW), bool(cap), query)
        # Only flash attention shares keys among heads, and it takes neither a mask nor float32.
        shares = mask is None and (query.is_cpu or query.dtype != torch.float32)
        repeats = 1 if shares else query.shape[1] // key.shape[1]
        places = (self._beside(query, group.queries), self._beside(query, group.keys))
        query, key, value = (
            part.transpose(1, 2) for part in _regrouped(query, key, value, *places, repeats)
        )
        if cap:
            scores = query @ key.transpose(2, 3)
            output = _capped_weights(scores, mask, scale or query.shape[-1] ** -0.5, cap) @ value
        else:
            output = functional.scaled_dot_product_attention(
                query,
                key,
                value,
                attn_mask=mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
        return output.transpose(1, 2).flatten(0, 1)

    def _mask(
        self, group: LengthGroup, window: int | None, always: bool, like: Tensor
    ) -> Tensor | None:
        key = (id(group), window, always, like.device)
        if key not in self._masks:
            visible = group.mask(window, always)
            self._masks[key] = None if visible is None else upload(visible, like.device)
        return self._masks[key]

    def _beside(self, tensor: Tensor, array: Any) -> Tensor:
        """The array on the tensor's device: a model split by layers has several."""
        key = (id(array), tensor.device)
        if key not in self._uploads:
            self._uploads[key] = upload(array, tensor.device)
        return self._uploads[key]


def _regrouped(
    query: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor, repeats: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each as [sequences, length, heads, head size]."""

    def picked(rows: Tensor, places: Tensor, times: int) -> Tensor:
        rows = rows.index_select(0, places.view(-1)).view(*places.shape, *rows.shape[1:])
        return rows if times == 1 else rows.repeat_interleave(times, dim=2)

    return picked(query, queries, 1), picked(key, keys, repeats), picked(value, keys, repeats)


def _capped_weights(scores: Tensor, visible: Any, scale: float, cap: float) -> Tensor:
    capped = (scores * (scale / cap)).tanh() * cap
    return capped.masked_fill(~visible, -torch.inf).softmax(-1, torch.float32).to(scores.dtype)
