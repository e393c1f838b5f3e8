"""What a replica needs, and which engine fits."""

import importlib.util
from dataclasses import dataclass

from sweeper.core.errors import InputError
from sweeper.model.source import ModelFacts

GIB = 1 << 30
ASSUMED_CARD_GIB = 80
VLLM_INSTALL = 'pip install ".[vllm]"'
_USABLE = 0.95  # of a card
_WORKSPACE = 4 * GIB  # activations, logits and the CUDA context, on each card
_CACHE_TOKENS = 16384
_LARGEST_GROUP = 16


def vllm_is_installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


@dataclass(frozen=True)
class Footprint:
    """The memory of one model at one precision."""

    facts: ModelFacts
    dtype: str

    @property
    def weights(self) -> int:
        return self.facts.parameters * self._width

    def cache(self, group: int, longest: int = 0) -> int:
        """vLLM's fixed cache of keys and values on each card. It need hold only a batch or two."""
        heads = max(1, self.facts.key_heads // group)
        per_token = 2 * self.facts.layers * heads * self.facts.head_size * self._width
        tokens = min(_CACHE_TOKENS, 4 * GIB // per_token)
        return per_token * max(tokens, 2 * longest + 256)

    def per_card(self, engine: str, group: int) -> int:
        workspace = min(_WORKSPACE, GIB + self.weights)
        if engine == "torch":
            return self.weights // group + workspace
        return 2 * self.weights // group + self.cache(group) + workspace + GIB

    def obstacle(self, engine: str, group: int, card: float | None) -> str | None:
        """Why a group of this size will not do. `card` is None where memory is not checked."""
        heads, key_heads = self.facts.heads, self.facts.key_heads
        if engine == "vllm" and (heads % group or (key_heads % group and group % key_heads)):
            return f"a group of {group} does not divide its {heads} heads ({key_heads} for keys)"
        if card is not None and (needed := self.per_card(engine, group)) > card * _USABLE:
            return f"it needs {needed / GIB:.3g} GiB on each of {group}, and a card has {card / GIB:.3g}"
        return None

    def groups(self, engine: str, card: float | None) -> list[int]:
        return [n for n in range(1, _LARGEST_GROUP + 1) if not self.obstacle(engine, n, card)]

    @property
    def _width(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class Choice:
    engine: str
    group: int
    reason: str


def choose_engine(
    footprint: Footprint, wanted: str, group: int | None, card: float | None, has_vllm: bool
) -> Choice:
    """`card` is one GPU's memory, or None on a CPU. With no `group`, the smallest that fits."""
    engine = "vllm" if wanted == "vllm" else "torch"
    workable = footprint.groups(engine, card)
    group = group or next(iter(workable), 1)
    if obstacle := footprint.obstacle(engine, group, card):
        nearest = min(workable, key=lambda size: abs(size - group), default=None)
        if nearest is not None:
            remedy = f"--gpus {nearest} would work."
        elif engine == "vllm" and (alone := footprint.groups("torch", card)):
            remedy = f"--engine torch --gpus {alone[0]} would work."
        else:
            remedy = f"No group of up to {_LARGEST_GROUP} such cards holds it."
        raise InputError(f"The model cannot run on {engine}: {obstacle}. {remedy}")
    if wanted == "vllm" and not has_vllm:
        raise InputError(f"vLLM is not installed. From the project's folder: {VLLM_INSTALL}")
    if wanted != "auto":
        return Choice(engine, group, "the job asks for it")
    if card is None:
        return Choice("torch", group, "vLLM is no faster on a CPU")
    if not has_vllm:
        return Choice("torch", group, f"vLLM is not installed ({VLLM_INSTALL})")
    if obstacle := footprint.obstacle("vllm", group, card):
        return Choice("torch", group, f"vLLM beside a torch copy will not do: {obstacle}")
    return Choice("vllm", group, "it is installed, and fits beside the torch copy")
