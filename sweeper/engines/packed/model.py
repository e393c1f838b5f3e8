"""The fast path: the model's own layers on one packed row, with attention by sequence."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.problem import Alphabet, Ids, Problem, Tokens
from sweeper.engines.devices import Lanes, upload
from sweeper.engines.families import SOFT_CAP, Family, decoder_layers, find_family, text_decoder
from sweeper.engines.packed import attention
from sweeper.engines.packed.attention import (
    Attention,
    KeysAndValues,
    Unsupported,
)
from sweeper.engines.packed.layer_patches import (
    make_layer_patches,
    narrow_last_layer,
)
from sweeper.engines.packed.packing import Packing, pack
from sweeper.engines.packed.prefix_cache import PrefixCache
from sweeper.engines.passes import Pass, logits_at, with_gradient
from sweeper.engines.patching import patch_attributes

_TRIAL = [(0, 0)]


def make_packed_model(model: Any, lanes: Lanes) -> "PackedModel | None":
    """None where the model needs anything that this path does not do."""
    family, decoder = find_family(model), text_decoder(model)
    if (
        family is None
        # Older releases of Falcon have attention of their own, which cannot be replaced.
        or not hasattr(sys.modules[type(decoder).__module__], "ALL_ATTENTION_FUNCTIONS")
        or getattr(decoder.config, "alibi", False)
        # Older releases of Gemma 2 default to sdpa, and so go without the cap that they ask for.
        or (SOFT_CAP in family.options and decoder.config._attn_implementation == "sdpa")
    ):
        return None
    try:
        return PackedModel(model, family, lanes)
    except Unsupported:
        return None


class PackedModel:
    """Runs batches without padding, and computes the tokens in front of a prompt only once."""

    def __init__(self, model: Any, family: Family, lanes: Lanes) -> None:
        self._model, self._family = model, family
        config = text_decoder(model).config
        self._patches = [
            (config, "_attn_implementation_internal", attention.IMPLEMENTATION),
            *make_layer_patches(model, family),
        ]
        packing = _pack_whole(_TRIAL)
        trial = Attention(family, [], packing, np.arange(0))
        example = self._keys_and_values(packing, trial)
        # Some models tell only their mask of a window, and none is made here.
        told = ["sliding_attention" if window else "full_attention" for window in trial.windows]
        if list(getattr(config, "layer_types", None) or told) != told:
            raise Unsupported("a window that attention is not told of")
        self._cache = PrefixCache(example, lanes)

    def run(self, batch: Sequence[tuple[Problem, Ids]], *, differentiable: bool) -> Pass:
        packing = pack(batch)
        # Shared beginnings of prompts are charged in full, so cost does not depend on packing.
        costs = [prompts.size + len(prompts) * len(problem.tail) for problem, prompts in batch]
        slots = self._cache.find(packing.prefixes, self._compute_prefixes)

        def forward() -> Pass:
            logits = self._run(packing, Attention(self._family, self._cache.layers, packing, slots))
            return Pass(logits, packing.prompt_rows, costs)

        return with_gradient(self._model, forward) if differentiable else forward()

    def forget(self) -> None:
        """Drop the prefixes, and with them their memory."""
        self._cache.clear()

    def _compute_prefixes(self, prefixes: Sequence[Tokens]) -> KeysAndValues:
        packing = _pack_whole(prefixes)
        return self._keys_and_values(packing, Attention(self._family, [], packing, np.arange(0)))

    @torch.no_grad()
    def _keys_and_values(self, packing: Packing, attend: Attention) -> KeysAndValues:
        attend.kept = []
        self._run(packing, attend)
        return attend.kept

    def _run(self, packing: Packing, attend: Attention) -> Tensor:
        model, arrays = self._model, (packing.ids, packing.positions, packing.target_rows)
        device = model.get_input_embeddings().weight.device
        ids, positions, rows = (upload(array, device) for array in arrays)
        with ExitStack() as stack:
            stack.callback(attention.current.reset, attention.current.set(attend))
            stack.enter_context(patch_attributes(self._patches))
            stack.enter_context(narrow_last_layer(model, rows))
            logits = logits_at(model, ids[None], rows, position_ids=positions[None])
        if len(attend.windows) != len(decoder_layers(model)):
            raise Unsupported("a layer that goes round the packed attention")
        return logits


def _pack_whole(sequences: Sequence[Tokens]) -> Packing:
    """Whole sequences, one after the other, sharing nothing."""
    problem = Problem((), (), (0,), Alphabet(np.zeros(1, dtype=np.int64)))
    return pack([(problem, np.array([tokens])) for tokens in sequences])
