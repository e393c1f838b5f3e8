"""Puts a model on the hardware that this process has been given."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch

from sweeper.core.engine import Engine
from sweeper.core.errors import InputError
from sweeper.engines.packed.layer_patches import store_by_output
from sweeper.engines.racing import RacingEngine
from sweeper.engines.tensor_parallel.comm import ProcessGroup
from sweeper.engines.tensor_parallel.engine import TensorParallelEngine
from sweeper.engines.torch_engine import TorchEngine
from sweeper.engines.vllm_engine import VllmEngine
from sweeper.model.cuda import local_card_bytes, wants_cuda
from sweeper.model.hardware import GIB, Footprint, choose_engine, vllm_is_installed
from sweeper.model.hub import fall_back_to_cache, retry_transient
from sweeper.model.pretrained import ModelFacts, load_model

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
        if footprint.is_tensor_parallel(group) or (choice.engine == "vllm" and group > 1):
            description += f"; tensor-parallel over {group} ranks"
        elif group > 1:
            description += f"; split by layers, because {footprint.why_by_layers(group)}"
            description += " (on the CPU, one process holds them all)" if card is None else ""
        if choice.engine == "torch":
            return self._torch(group, card), description
        vllm = self._vllm(group, card)
        return (cast(Engine, RacingEngine(vllm)) if self.engine == "auto" else vllm), description

    def shard(self, group: ProcessGroup, device: torch.device) -> TorchEngine:
        """Called in each rank."""
        model = load_model(self.facts.source, self.dtype, group).to(device)
        return TorchEngine(model, group=group)

    @property
    def _footprint(self) -> Footprint:
        return Footprint(self.facts.shape, self.dtype, self.split)

    @retry_transient
    def _vllm(self, group: int, card: int | None) -> VllmEngine:
        source, cache = self.facts.source, self._footprint.cache(group, self.longest)
        taken = self._footprint.weights // group + cache + 2 * GIB
        with fall_back_to_cache(source.name):
            return VllmEngine(
                partial(self._torch, group, None if card is None else card - taken),
                on_gpu=card is not None,
                model=source.name,
                **source.options,
                dtype=self.dtype,
                tensor_parallel_size=group,
                max_model_len=self.longest + 1,
                kv_cache_memory_bytes=cache,
                # With a fixed cache, this only says how much must be free when vLLM starts.
                gpu_memory_utilization=0.05 if card is None else min(0.9, taken / card),
            )

    def _torch(self, group: int, room: int | None) -> TorchEngine | TensorParallelEngine:
        """`room` is the memory on each card that the weights may take; None for the CPU."""
        if self._footprint.is_tensor_parallel(group):
            return TensorParallelEngine(
                self.shard, [None] * group if room is None else range(group)
            )
        placement: dict[str, Any] = {} if room is None else {"device_map": {"": 0}}
        if room is not None and group > 1:
            placement = {"device_map": "balanced", "max_memory": dict.fromkeys(range(group), room)}
        model = load_model(self.facts.source, self.dtype, **placement)
        if room is None and self.prepares:
            store_by_output(model)
        return TorchEngine(model, prepares=self.prepares)
