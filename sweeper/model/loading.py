"""Puts a model on the hardware that this process has been given."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from sweeper.core.engine import Engine
from sweeper.core.errors import InputError
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.hardware import GIB, Footprint, choose_engine, vllm_is_installed
from sweeper.model.source import ModelFacts, load_model

log = logging.getLogger(__name__)


def local_card_bytes() -> int | None:
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return min(
        (torch.cuda.get_device_properties(card).total_memory for card in cards), default=None
    )


def wants_cuda(device: str) -> bool:
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("The device is cuda, but torch finds no GPU here. Use --device cpu.")
    return device != "cpu" and torch.cuda.is_available()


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

    def covers(self, other: "EngineLoader") -> bool:
        """Whether the engine that this loads will do for the other's work too."""
        # Only vLLM is told the longest sequence, and `auto` never takes it on a CPU.
        unbounded = self.engine == "torch" or (self.engine, self.device) == ("auto", "cpu")
        fits = unbounded or other.longest <= self.longest
        return fits and replace(other, longest=self.longest) == self

    def __call__(self) -> tuple[Engine, str]:
        """The engine, and a line that says which it is and why."""
        card = local_card_bytes() if wants_cuda(self.device) else None
        footprint = Footprint(self.facts, self.dtype)
        choice = choose_engine(footprint, self.engine, self.group, card, vllm_is_installed())
        if card is not None and choice.group > torch.cuda.device_count():
            raise InputError(
                f"The model needs {choice.group} GPUs; {torch.cuda.device_count()} found."
            )
        where = "the CPU" if card is None else f"{choice.group} GPU(s)"
        description = f"{choice.engine} on {where} in {self.dtype}, because {choice.reason}"
        if choice.engine == "torch":
            return self._torch(choice.group, card), description

        from sweeper.engines.vllm_engine import VllmEngine

        source, cache = self.facts.source, footprint.cache(choice.group, self.longest)
        taken = footprint.weights // choice.group + cache + 2 * GIB
        engine = VllmEngine(
            partial(self._torch, choice.group, None if card is None else card - taken),
            on_gpu=card is not None,
            model=source.name,
            **source.options,
            dtype=self.dtype,
            tensor_parallel_size=choice.group,
            max_model_len=self.longest + 1,
            kv_cache_memory_bytes=cache,
            # With a fixed cache, this only says how much must be free when vLLM starts.
            gpu_memory_utilization=0.05 if card is None else min(0.9, taken / card),
        )
        return engine, description

    def _torch(self, group: int, room: int | None) -> TorchEngine:
        """`room` is the memory on each card that the weights may take; None for the CPU."""
        source = self.facts.source
        if room is None:
            return TorchEngine(load_model(source, self.dtype))
        if group == 1:
            return TorchEngine(load_model(source, self.dtype, device_map={"": 0}))
        memory = dict.fromkeys(range(group), room)
        return TorchEngine(load_model(source, self.dtype, device_map="balanced", max_memory=memory))
