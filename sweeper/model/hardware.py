"""What a replica needs, and which engine fits."""

import importlib.util
from dataclasses import dataclass

from sweeper.core.errors import InputError
from sweeper.engines.vllm.engine import RULE
from sweeper.model.shape import Shape

GIB = 1 << 30
ASSUMED_CARD_GIB = 80
VLLM_INSTALL = 'pip install ".[vllm]"'
LARGEST_NODE = 8  # cards, where the node is not known
_USABLE = 0.95  # of a card
_BASE = 3 * GIB // 2  # the CUDA context, the libraries' workspaces and a scoring batch
_SMALLEST_BATCH = 2048  # a model fits if a batch of this size does; running out of memory halves it
_CACHE_TOKENS = 16384
LARGEST_GROUP = 16


def vllm_is_installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


@dataclass(frozen=True)
class Footprint:
    """The memory of one model at one precision."""

    shape: Shape
    dtype: str
    split: str = "auto"
    """What the job asks for: `tensor`, `layers` or `auto`."""

    @property
    def weights(self) -> int:
        return self.shape.parameters * self._width

    def is_tensor_parallel(self, group: int) -> bool:
        return group > 1 and self.split != "layers" and self.shape.divides(group)

    def share(self, group: int) -> int:
        """The torch engine's weights on each card."""
        if not self.is_tensor_parallel(group):
            return self.weights // group
        cut = self.shape.sharded_parameters * self._width
        return cut // group + self.weights - cut

    def backward(self, group: int, batch_tokens: int) -> int:
        """What a batch of gradients takes on each card. Its tokens count twice."""
        shape, tokens = self.shape, batch_tokens // 2
        saved = tokens * shape.layers * shape.saved_per_token * self._width
        if self.is_tensor_parallel(group):  # the norms' inputs, about a fifth, are on every rank
            saved = saved // 5 + saved * 4 // 5 // group
        elif group > 1:  # each batch in flight has memory of its own
            saved = saved * (group + 1) // group
        # Afterwards each prompt position, one token in five, has a few rows of the vocabulary.
        return max(saved, tokens // 5 * 6 * 4 * shape.embedding_rows)

    def cache(self, group: int, longest: int = 0) -> int:
        """vLLM's fixed cache of keys and values on each card. It need hold only a batch or two."""
        heads = max(1, self.shape.key_heads // group)
        per_token = 2 * self.shape.layers * heads * self.shape.head_size * self._width
        tokens = min(_CACHE_TOKENS, 4 * GIB // per_token)
        return per_token * max(tokens, 2 * longest + 256)

    def per_card(self, engine: str, group: int, batch_tokens: int = _SMALLEST_BATCH) -> int:
        base = min(_BASE, GIB // 2 + self.weights)
        torch = self.share(group) + base + self.backward(group, batch_tokens)
        if engine == "torch":
            return torch
        second_copy = 0 if self.shape.shares_with_vllm else self.weights // group
        return torch + second_copy + self.cache(group) + GIB

    def obstacle(self, engine: str, group: int, card: float | None) -> str | None:
        """Why a group of this size will not do. `card` is None where memory is not checked."""
        needs_shards = engine == "vllm" or self.split == "tensor"
        if needs_shards and group > 1 and not self.is_tensor_parallel(group):
            return self.why_by_layers(group)
        if card is not None and (needed := self.per_card(engine, group)) > card * _USABLE:
            return f"it needs {needed / GIB:.3g} GiB on each of {group}, and a card has {card / GIB:.3g}"
        return None

    def groups(self, engine: str, card: float | None) -> list[int]:
        return [n for n in range(1, LARGEST_GROUP + 1) if not self.obstacle(engine, n, card)]

    def why_by_layers(self, group: int) -> str:
        shape = self.shape
        if self.split == "layers":
            return "the job asks for a split by layers"
        if not shape.sharded_parameters:
            return "there is no plan for splitting this model's layers"
        return f"a group of {group} does not divide its {shape.heads} heads ({shape.key_heads} for keys)"

    @property
    def _width(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class EngineChoice:
    engine: str
    group: int
    reason: str

    @property
    def rule(self) -> str:
        """Which library does what."""
        return RULE if self.engine == "vllm" else "torch does everything"


def choose_engine(
    footprint: Footprint,
    wanted: str,
    group: int | None,
    card: float | None,
    has_vllm: bool,
    most: int = LARGEST_NODE,
) -> EngineChoice:
    """`card` is one GPU's memory, or None on a CPU. With no `group`, one of up to `most` is chosen."""
    engine = "vllm" if wanted == "vllm" else "torch"
    workable = footprint.groups(engine, card)
    group = group or _choose_group_size(footprint, workable, most)
    if obstacle := footprint.obstacle(engine, group, card):
        nearest = min(workable, key=lambda size: abs(size - group), default=None)
        if nearest is not None:
            remedy = f"--gpus {nearest} would work."
        elif engine == "vllm" and (alone := footprint.groups("torch", card)):
            remedy = f"--engine torch --gpus {alone[0]} would work."
        else:
            remedy = f"No group of up to {LARGEST_GROUP} such cards holds it."
        raise InputError(f"The model cannot run on {engine}: {obstacle}. {remedy}")
    if wanted == "vllm" and not has_vllm:
        raise InputError(f"vLLM is not installed. From the project's folder: {VLLM_INSTALL}")
    if wanted != "auto":
        return EngineChoice(engine, group, "the job asks for it")
    if card is None:
        return EngineChoice("torch", group, "vLLM is no faster on a CPU")
    if not has_vllm:
        return EngineChoice("torch", group, f"vLLM is not installed ({VLLM_INSTALL})")
    if footprint.dtype == "float32":
        return EngineChoice("torch", group, "vLLM's fast kernels are for half precision")
    if not footprint.shape.shares_with_vllm:
        return EngineChoice("torch", group, "vLLM would need a second copy of this model's weights")
    if obstacle := footprint.obstacle("vllm", group, card):
        return EngineChoice("torch", group, f"vLLM will not do: {obstacle}")
    return EngineChoice("vllm", group, "it runs on the same weights as torch")


def _choose_group_size(footprint: Footprint, workable: list[int], most: int) -> int:
    """A model that fits one card gets one. Else the smallest tensor-parallel group that fits."""
    smallest = next(iter(workable), 1)
    parallel = [size for size in workable if footprint.is_tensor_parallel(size)]
    return 1 if smallest == 1 else next((size for size in parallel if size <= most), smallest)
