"""The fast path: the model's own layers on one packed row, with attention by sequence."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.core.engine import RELATIVE_ROUNDING
from sweeper.core.problem import Alphabet, Ids, Problem, Tokens
from sweeper.engines.devices import Lanes, is_out_of_memory, upload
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
from sweeper.engines.packed.lean_layers import LeanLayer, RotatingAttention, can_be_lean
from sweeper.engines.packed.packing import Packing, pack
from sweeper.engines.packed.prefix_cache import PrefixCache
from sweeper.engines.passes import Pass, logits_at, with_gradient
from sweeper.engines.patching import Patch, patch_attributes

_TRIAL = [(0, 0)]
_LEAN_TRIAL = [(0, 1, 1, 0, 1, 0, 0)]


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
        self._lean: dict[nn.Module | None, LeanLayer] = {}
        self._patches = _group_patches(model, family)
        packing = _pack_whole(_TRIAL)
        trial = Attention(family, [], packing, np.arange(0))
        example = self._keys_and_values(packing, trial)
        # Some models tell only their mask of a window, and none is made here.
        told = ["sliding_attention" if window else "full_attention" for window in trial.windows]
        if list(getattr(config, "layer_types", None) or told) != told:
            raise Unsupported("a window that attention is not told of")
        self._cache = PrefixCache(example, lanes)
        self._adopt_lean_layers()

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

    @torch.no_grad()
    def _adopt_lean_layers(self) -> None:
        """Use them if they agree with the layers of this release of transformers."""
        layers = decoder_layers(self._model)[:-1]  # the last one is narrowed, by hooks
        packing = _pack_whole(_LEAN_TRIAL)
        usual, lean = (Attention(self._family, [], packing, np.arange(0)) for _ in range(2))
        try:
            if made := {layer: LeanLayer(layer) for layer in layers if can_be_lean(layer)}:
                expected, self._lean = self._run(packing, usual), made
                gap = (self._run(packing, lean) - expected).abs().max() / expected.abs().max()
                most = RELATIVE_ROUNDING[str(expected.dtype).removeprefix("torch.")]
                self._lean = made if gap <= most and lean.windows == usual.windows else {}
        except Exception as error:  # the layers have other parts or arguments
            if is_out_of_memory(error):
                raise
            self._lean = {}

    def _choose_patches(self, attend: Attention) -> list[Patch]:
        rotating, patches = RotatingAttention(attend), list[Patch]()
        for layer, usual in self._patches.items():
            lean = self._lean.get(layer)
            patches += [lean.make_patch(rotating)] if lean and lean.is_usable() else usual
        return patches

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
            stack.enter_context(patch_attributes(self._choose_patches(attend)))
            stack.enter_context(narrow_last_layer(model, rows))
            logits = logits_at(model, ids[None], rows, position_ids=positions[None])
        if len(attend.windows) != len(decoder_layers(model)):
            raise Unsupported("a layer that goes round the packed attention")
        return logits


def _group_patches(model: Any, family: Family) -> dict[nn.Module | None, list[Patch]]:
    """The usual patches, by the decoder layer that they are in, if any."""
    config, layers = text_decoder(model).config, decoder_layers(model)
    groups: dict[nn.Module | None, list[Patch]] = {layer: [] for layer in layers}
    groups[None] = [(config, "_attn_implementation_internal", attention.IMPLEMENTATION)]
    layer_of = {part: layer for layer in layers for part in layer.modules()}
    for patch in make_layer_patches(model, family):
        groups[layer_of.get(patch[0])].append(patch)
    return groups


def _pack_whole(sequences: Sequence[Tokens]) -> Packing:
    """Whole sequences, one after the other, sharing nothing."""
    problem = Problem((), (), (0,), Alphabet(np.zeros(1, dtype=np.int64)))
    return pack([(problem, np.array([tokens])) for tokens in sequences])
