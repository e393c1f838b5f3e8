"""The fast path: the model's own layers on one packed row, with attention regrouped by sequence."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from sweeper.core.problem import Ids, Problem, Tokens
from sweeper.engines.packing import Packing, pack
from sweeper.engines.passes import Pass, logits_at, upload
from sweeper.engines.shortcuts import decoder_layers, faster_layers, last_layer_only_at, replaced

# In these, tokens meet only in plain causal attention, and position comes from position_ids.
_FAMILIES = {"gpt2", "llama", "gpt_neox", "falcon"}
_IMPLEMENTATION = "sweeper_packed"
_CACHE_BYTES = {"cpu": 256 << 20, "cuda": 2 << 30}

KeysAndValues = list[tuple[Tensor, Tensor]]
"""For each layer, two of [tokens, key heads, head size]."""

_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def _attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    rows = (part[0].transpose(0, 1) for part in (query, key, value))
    return _attend.get()(*rows, options.get("scaling"))[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def supports(model: Any) -> bool:
    config = model.config
    rope = str((getattr(config, "rope_parameters", None) or {}).get("rope_type"))
    return (
        config.model_type in _FAMILIES
        and type(model).__module__.startswith("transformers.models.")
        # Older releases of Falcon have attention of their own, which cannot be replaced.
        and hasattr(sys.modules[type(model).__module__], "ALL_ATTENTION_FUNCTIONS")
        and not getattr(config, "alibi", False)
        and rope not in ("dynamic", "longrope")  # these depend on the longest sequence in the row
    )


class _Attention:
    """Attention for one pass, called once by each layer in turn."""

    def __init__(self, packing: Packing, cached: list[KeysAndValues], keep: bool = False) -> None:
        self.packing, self.cached, self.keep = packing, cached, keep
        self.layer = 0
        self.kept: KeysAndValues = []
        self._uploads: dict[tuple[int, torch.device], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """All three are [tokens, heads, head size], and so is the result."""
        if self.keep:
            self.kept.append((key.clone(), value.clone()))
        if self.cached:
            key = torch.cat([key, *(prefix[self.layer][0] for prefix in self.cached)])
            value = torch.cat([value, *(prefix[self.layer][1] for prefix in self.cached)])
        self.layer += 1
        outputs = [
            functional.scaled_dot_product_attention(
                self._gather(query, group.queries).transpose(1, 2),
                self._gather(key, group.keys).transpose(1, 2),
                self._gather(value, group.keys).transpose(1, 2),
                attn_mask=None if group.mask is None else self._beside(query, group.mask),
                is_causal=group.mask is None,
                scale=scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
            .transpose(1, 2)
            .flatten(0, 1)
            for group in self.packing.groups
        ]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return self._gather(joined, self.packing.owners)

    def _gather(self, rows: Tensor, places: Ids) -> Tensor:
        picked = rows.index_select(0, self._beside(rows, places).view(-1))
        return picked.view(*places.shape, *rows.shape[1:])

    def _beside(self, tensor: Tensor, array: Any) -> Tensor:
        """The array on the tensor's device: a model split by layers has several."""
        key = (id(array), tensor.device)
        if key not in self._uploads:
            self._uploads[key] = upload(array, tensor.device)
        return self._uploads[key]


class PackedModel:
    """Runs batches without padding, and computes the tokens in front of a prompt only once."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._faster = faster_layers(model)
        self._prefixes: OrderedDict[Tokens, KeysAndValues] = OrderedDict()

    def __call__(self, batch: Sequence[tuple[Problem, Ids]]) -> Pass:
        packing = pack(batch)
        # Shared beginnings of prompts are charged in full, so cost does not depend on packing.
        costs = [prompts.size + len(prompts) * len(problem.tail) for problem, prompts in batch]
        for problem, _ in batch:
            self._cache_prefix(problem)
        cached = [self._prefixes[prefix] for prefix in packing.prefixes]
        self._forget_old_prefixes()
        return Pass(self._run(_Attention(packing, cached)), packing.prompt_rows, costs)

    def _cache_prefix(self, problem: Problem) -> None:
        prefix = problem.before
        if not prefix:
            return
        if prefix in self._prefixes:
            self._prefixes.move_to_end(prefix)
            return
        alone = Problem((), (), problem.target[:1], problem.alphabet)
        attention = _Attention(pack([(alone, np.array([prefix]))]), [], keep=True)
        with torch.no_grad():
            self._run(attention)
        self._prefixes[prefix] = attention.kept

    def _forget_old_prefixes(self) -> None:
        sizes = [2 * len(layers) * layers[0][0].nbytes for layers in self._prefixes.values()]
        excess = sum(sizes) - _CACHE_BYTES[self._model.device.type]
        for size in sizes[:-1]:
            if excess <= 0:
                break
            self._prefixes.popitem(last=False)
            excess -= size

    def _run(self, attention: _Attention) -> Tensor:
        model, packing = self._model, attention.packing
        ids, positions, rows = (
            upload(array, model.device)
            for array in (packing.ids[None], packing.positions[None], packing.target_rows)
        )
        with ExitStack() as stack:
            stack.callback(_attend.reset, _attend.set(attention))
            stack.enter_context(replaced([(model.config, "_attn_implementation", _IMPLEMENTATION)]))
            stack.enter_context(replaced(self._faster))
            stack.enter_context(last_layer_only_at(model, rows))
            logits = logits_at(model, ids, rows, position_ids=positions)
        if attention.layer != len(decoder_layers(model)):
            raise RuntimeError("a layer went round the packed attention, and mixed sequences")
        return logits
