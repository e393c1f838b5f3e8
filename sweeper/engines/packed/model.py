"""The fast path: the model's own layers on one packed row, with attention by sequence."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.errors import first_line
from sweeper.core.problem import Alphabet, Ids, Problem, Tokens
from sweeper.engines.devices import Lanes, is_out_of_memory, upload
from sweeper.engines.families import SOFT_CAP, Family, decoder_layers, find_family, text_decoder
from sweeper.engines.packed import attention
from sweeper.engines.packed.attention import (
    Attention,
    GroupedAttention,
    KeysAndValues,
    TiledAttention,
    Unsupported,
)
from sweeper.engines.packed.layer_patches import (
    make_layer_patches,
    narrow_last_layer,
)
from sweeper.engines.packed.packing import Packing, pack
from sweeper.engines.packed.prefix_cache import PrefixCache
from sweeper.engines.packed.static_passes import PackedGraphs
from sweeper.engines.passes import Pass, logits_at, with_gradient
from sweeper.engines.patching import patch_attributes

log = logging.getLogger(__name__)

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


def has_tensor_cores(tensor: Tensor) -> bool:
    """Whether it is on a card that Triton builds our kernel for."""
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) >= (8, 0)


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
        trial = GroupedAttention(family, [], packing, np.arange(0))
        example = self._keys_and_values(packing, trial)
        # Some models tell only their mask of a window, and none is made here.
        told = ["sliding_attention" if window else "full_attention" for window in trial.windows]
        if list(getattr(config, "layer_types", None) or told) != told:
            raise Unsupported("a window that attention is not told of")
        self._cache = PrefixCache(example, lanes)
        self._plan_tiles = self._try_kernel(example)
        self._graphs: PackedGraphs | None = None
        self._graphed_cache: KeysAndValues | None = None

    def run(
        self, batch: Sequence[tuple[Problem, Ids]], *, differentiable: bool, as_graph: bool
    ) -> Pass:
        packing = pack(batch)
        # Shared beginnings of prompts are charged in full, so cost does not depend on packing.
        costs = [prompts.size + len(prompts) * len(problem.tail) for problem, prompts in batch]
        slots = self._cache.find(packing.prefixes, self._compute_prefixes)
        plan = self._plan_tiles(packing, slots) if self._plan_tiles else None
        if as_graph and plan is not None and (graphs := self._current_graphs).takes(packing, plan):
            logits, gradient = graphs.run(packing, plan, differentiable)
            return Pass(logits, packing.prompt_rows, costs, gradient)

        def forward() -> Pass:
            logits = self._run(packing, self._attention(packing, slots, plan))
            return Pass(logits, packing.prompt_rows, costs)

        return with_gradient(self._model, forward) if differentiable else forward()

    def forget(self) -> None:
        """Drop the prefixes and the graphs, and with them their memory."""
        self._graphs = self._graphed_cache = None
        self._cache.clear()

    @property
    def _current_graphs(self) -> PackedGraphs:
        if self._graphs is None or self._graphed_cache is not self._cache.layers:
            self._graphs = PackedGraphs(self._model, self._run_planned)
            self._graphed_cache = self._cache.layers
        return self._graphs

    def _try_kernel(self, example: KeysAndValues) -> Callable[[Packing, Ids], Ids] | None:
        """What plans a pass for the attention kernel, if that runs here."""
        if not all(has_tensor_cores(key) for key, _ in example):
            return None
        try:
            from sweeper.engines.packed.attention_kernel import WIDEST_HEAD_BYTES, plan_tiles

            if any(key[0, 0].nbytes > WIDEST_HEAD_BYTES for key, _ in example):
                return None
            packing, slots = _pack_whole(_TRIAL), np.arange(0)
            self._keys_and_values(
                packing, self._attention(packing, slots, plan_tiles(packing, slots))
            )
        except Exception as error:  # such as a host with no Triton, or no C compiler for it
            if is_out_of_memory(error):
                raise
            log.warning("Cannot build the attention kernel, so it is slower: %s", first_line(error))
            return None
        return plan_tiles

    def _attention(self, packing: Packing, slots: Ids, plan: Ids | None) -> Attention:
        if plan is None:
            return GroupedAttention(self._family, self._cache.layers, packing, slots)
        return TiledAttention(self._family, self._cache.layers, cache(partial(upload, plan)))

    def _compute_prefixes(self, prefixes: Sequence[Tokens]) -> KeysAndValues:
        packing, slots = _pack_whole(prefixes), np.arange(0)
        plan = self._plan_tiles(packing, slots) if self._plan_tiles else None
        return self._keys_and_values(packing, self._attention(packing, slots, plan))

    @torch.no_grad()
    def _keys_and_values(self, packing: Packing, attend: Attention) -> KeysAndValues:
        attend.kept = []
        self._run(packing, attend)
        return attend.kept

    def _run(self, packing: Packing, attend: Attention) -> Tensor:
        device = self._model.get_input_embeddings().weight.device
        arrays = (packing.ids, packing.positions, packing.target_rows)
        return self._run_model(attend, *(upload(array, device) for array in arrays))

    def _run_planned(self, ids: Tensor, positions: Tensor, rows: Tensor, plan: Tensor) -> Tensor:
        attend = TiledAttention(self._family, self._cache.layers, lambda _: plan)
        return self._run_model(attend, ids, positions, rows)

    def _run_model(self, attend: Attention, ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        model = self._model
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
