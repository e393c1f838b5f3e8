"""Puts a model on the hardware that this process has been given."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from sweeper.core.engine import Engine
from sweeper.core.errors import InputError
from sweeper.engines.packed.layer_patches import store_by_output
from sweeper.engines.tensor_parallel.comm import ProcessGroup
from sweeper.engines.tensor_parallel.engine import TensorParallelEngine
from sweeper.engines.torch_engine import TorchEngine
from sweeper.engines.vllm.engine import VllmEngine
from sweeper.engines.vllm.launch import keep_unpatched, start_vllm
from sweeper.engines.vllm.shared_weights import VOCABULARY_PADDING, share_weights
from sweeper.model.cuda import local_card_bytes, wants_cuda
from sweeper.model.hardware import GIB, Footprint, choose_engine, vllm_is_installed
from sweeper.model.hub import fall_back_to_cache, retry_transient
from sweeper.model.pretrained import ModelFacts, build_without_weights, load_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineLoader:
    """Travels to each replica, where it is called once."""

    facts: ModelFacts
    dtype: str
    engine: str
    device: str
    group: int | None
    longest: int
    """The longest sequence that the engine will see."""
    split: str = "auto"
    prepares: bool = True
    """Whether to spend time at the start that only many searches repay."""

    def covers(self, other: "EngineLoader") -> bool:
        """Whether the engine that this loads will do for the other's work too."""
        # Only vLLM is sized by the longest sequence.
        fits = self._is_torch or other.longest <= self.longest
        engine = self.engine if self._is_torch and other._is_torch else other.engine
        return fits and replace(other, longest=self.longest, engine=engine) == self

    @property
    def _is_torch(self) -> bool:
        return self.engine == "torch" or (self.engine, self.device) == ("auto", "cpu")

    def __call__(self) -> tuple[Engine, str]:
        """The engine, and a line that says which it is and why."""
        card = local_card_bytes() if wants_cuda(self.device) else None
        footprint, cards = self._footprint, torch.cuda.device_count()
        choice = choose_engine(footprint, self.engine, self.group, card, vllm_is_installed(), cards)
        group = choice.group
        if card is not None and group > cards:
            raise InputError(f"The model needs {group} GPUs; {cards} found.")
        where = "the CPU" if card is None else f"{group} GPU(s)"
        description = f"{choice.engine} on {where} in {self.dtype}, because {choice.reason}"
        if footprint.is_tensor_parallel(group):
            description += f"; tensor-parallel over {group} ranks"
        elif group > 1:
            description += f"; split by layers, because {footprint.why_by_layers(group)}"
            description += " (on the CPU, one process holds them all)" if card is None else ""
        if footprint.is_tensor_parallel(group):
            load = self.load_vllm if choice.engine == "vllm" else self.shard
            cards_of_ranks = [None] * group if card is None else range(group)
            return TensorParallelEngine(load, cards_of_ranks), description
        if choice.engine == "vllm":
            device = torch.device("cpu") if card is None else torch.device("cuda", 0)
            return self.load_vllm(ProcessGroup(), device), description
        return self._load_torch(group, card), description

    def shard(self, group: ProcessGroup, device: torch.device) -> TorchEngine:
        """Called in each rank."""
        model = load_model(self.facts.source, self.dtype, group).to(device)
        return TorchEngine(model, group=group)

    def load_vllm(self, group: ProcessGroup, device: torch.device) -> VllmEngine:
        """Called in each rank, or for the whole model."""
        source, model = self.facts.source, build_without_weights(self.facts.source, self.dtype)
        with keep_unpatched(model):
            llm = self._start_vllm(group, device)
        if self.facts.shape.shares_with_vllm:
            group.padding = VOCABULARY_PADDING
            if llm.apply_model(lambda vllm_model: share_weights(model, vllm_model, group))[0]:
                return VllmEngine(llm, model, group)
            log.warning("This build of vLLM repacks its weights, so torch loads a second copy.")
            group.padding = 1
        if group.size > 1:
            return VllmEngine(llm, load_model(source, self.dtype, group).to(device), group)
        return VllmEngine(llm, load_model(source, self.dtype, device_map={"": device}), group)

    @property
    def _footprint(self) -> Footprint:
        return Footprint(self.facts.shape, self.dtype, self.split)

    @retry_transient
    def _start_vllm(self, group: ProcessGroup, device: torch.device) -> Any:
        source, cache = self.facts.source, self._footprint.cache(group.size, self.longest)
        taken = self._footprint.share(group.size) + cache + 2 * GIB
        card = local_card_bytes() if device.type == "cuda" else None
        with fall_back_to_cache(source.name):
            return start_vllm(
                group,
                device,
                model=source.name,
                **source.options,
                dtype=self.dtype,
                max_model_len=self.longest + 1,
                kv_cache_memory_bytes=cache,
                # With a fixed cache, this only says how much must be free when vLLM starts.
                gpu_memory_utilization=0.05 if card is None else min(0.9, taken / card),
            )

    def _load_torch(self, group: int, card: int | None) -> TorchEngine:
        """Load the whole model in this process. `card` is each GPU's memory, or None on the CPU."""
        placement: dict[str, Any] = {} if card is None else {"device_map": {"": 0}}
        if card is not None and group > 1:
            placement = {"device_map": "balanced", "max_memory": dict.fromkeys(range(group), card)}
        model = load_model(self.facts.source, self.dtype, **placement)
        if card is None and self.prepares:
            store_by_output(model)
        return TorchEngine(model, prepares=self.prepares)
