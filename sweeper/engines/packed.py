"""The fast path: the model's own layers on one packed row, with attention regrouped by sequence."""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.problem import Alphabet, Ids, Problem, Tokens
from sweeper.engines import attention
from sweeper.engines.attention import Attention, KeysAndValues, Unsupported
from sweeper.engines.devices import Lanes, upload
from sweeper.engines.families import (
    SOFT_CAP,
    Family,
    decoder_layers,
    family_of,
    text_decoder,
)
from sweeper.engines.packing import pack
from sweeper.engines.passes import Pass, logits_at
from sweeper.engines.shortcuts import faster_layers, last_layer_only_at, replaced

_CPU_CACHE_BYTES = 1 << 30
_CACHE_SHARE = 16  # of a card; what is free would differ between ranks, whose caches must not


def packed_model(model: Any, lanes: Lanes) -> "PackedModel | None":
    """None where the model needs anything that this path does not do."""
    family, decoder = family_of(model), text_decoder(model)
    if (
        family is None
        # Older releases of Falcon have attention of their own, which cannot be replaced.
        or not hasattr(sys.modules[type(decoder).__module__], "ALL_ATTENTION_FUNCTIONS")
        or getattr(decoder.config, "alibi", False)
        # Older releases of Gemma 2 default to sdpa, and so go without the cap that they ask for.
        or (SOFT_CAP in family.options and decoder.config._attn_implementation == "sdpa")
    ):
        return None
    packed = PackedModel(model, family, lanes)
    try:
        windows = packed.alone([(0, 0)]).windows
    except Unsupported:
        return None
    # Some models tell only their mask of a window, and none is made here.
    kinds = getattr(decoder.config, "layer_types", None)
    told = ["sliding_attention" if window else "full_attention" for window in windows]
    return packed if not kinds or list(kinds) == told else None


class PackedModel:
    """Runs batches without padding, and computes the tokens in front of a prompt only once."""

    def __init__(self, model: Any, family: Family, lanes: Lanes) -> None:
        self._model, self._family, self._lanes = model, family, lanes
        config = text_decoder(model).config
        self._replacements = [
            (config, "_attn_implementation_internal", attention.IMPLEMENTATION),
            *faster_layers(model, family),
        ]
        self._prefixes: OrderedDict[Tokens, KeysAndValues] = OrderedDict()
        self._cache_bytes = _CPU_CACHE_BYTES
        if model.device.type == "cuda":
            self._cache_bytes = torch.cuda.get_device_properties(0).total_memory // _CACHE_SHARE

    def __call__(self, batch: Sequence[tuple[Problem, Ids]]) -> Pass:
        packing = pack(batch)
        # Shared beginnings of prompts are charged in full, so cost does not depend on packing.
        costs = [prompts.size + len(prompts) * len(problem.tail) for problem, prompts in batch]
        cached = self._cached(packing.prefixes)
        self._forget_old_prefixes()
        logits = self._run(Attention(self._family, packing, cached))
        return Pass(logits, packing.prompt_rows, costs, cached)

    @torch.no_grad()
    def alone(self, sequences: Sequence[Tokens]) -> Attention:
        """A pass over whole sequences, whose keys and values are kept, one after the other."""
        problem = Problem((), (), (0,), Alphabet(np.zeros(1, dtype=np.int64)))
        packing = pack([(problem, np.array([tokens])) for tokens in sequences])
        seen = Attention(self._family, packing, [], keep=True)
        self._run(seen)
        return seen

    def forget_prefixes(self) -> None:
        self._prefixes.clear()

    def _cached(self, prefixes: Sequence[Tokens]) -> list[KeysAndValues]:
        if missing := [tokens for tokens in prefixes if tokens not in self._prefixes]:
            kept, start = self.alone(missing).kept, 0
            for tokens in missing:  # copies, so that each can be forgotten by itself
                own = slice(start, start := start + len(tokens))
                self._prefixes[tokens] = [(k[own].clone(), v[own].clone()) for k, v in kept]
            self._lanes.share()
        for tokens in prefixes:
            self._prefixes.move_to_end(tokens)
        return [self._prefixes[tokens] for tokens in prefixes]

    def _forget_old_prefixes(self) -> None:
        sizes = [2 * len(layers) * layers[0][0].nbytes for layers in self._prefixes.values()]
        excess = sum(sizes) - self._cache_bytes
        for size in sizes[:-1]:
            if excess <= 0:
                break
            self._prefixes.popitem(last=False)
            excess -= size

    def _run(self, own: Attention) -> Tensor:
        model, packing = self._model, own.packing
        ids, positions, rows = (
            upload(array, model.get_input_embeddings().weight.device)
            for array in (packing.ids[None], packing.positions[None], packing.target_rows)
        )
        with ExitStack() as stack:
            stack.callback(attention.current.reset, attention.current.set(own))
            stack.enter_context(replaced(self._replacements))
            stack.enter_context(last_layer_only_at(model, rows))
            logits = logits_at(model, ids, rows, position_ids=positions)
        if len(own.windows) != len(decoder_layers(model)):
            raise Unsupported("a layer that goes round the packed attention")
        return logits
