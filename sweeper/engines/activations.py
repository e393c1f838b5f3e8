"""Reads what a model's first layers make of some tokens, without running the rest."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from sweeper.engines.families import text_decoder

_LAYERS_READ = 4


class _DeepEnough(Exception):
    """Ends a pass at the last layer that is read."""


def choose_layers(model: Any) -> list[nn.Module]:
    """A few decoder layers, evenly spaced over the first third. Deeper ones add nothing."""
    layers = [
        module
        for module in text_decoder(model).modules()
        if isinstance(module, GradientCheckpointingLayer)
    ]
    places = np.unique(np.linspace(0, -(-len(layers) // 3), _LAYERS_READ).round().astype(int))
    return [layers[place] for place in places] if layers else []


def read_layer_inputs(layers: list[nn.Module], forward: Callable[[], object]) -> Tensor:
    """[places in the flattened input, layers, width] What each layer is given, normalised."""
    inputs: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs.append(normalise(args[0] if args else kwargs["hidden_states"]).flatten(0, -2))
        if len(inputs) == len(layers):
            raise _DeepEnough

    with ExitStack() as stack, suppress(_DeepEnough):
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(keep, with_kwargs=True))
        forward()
    return torch.stack([hidden.to(inputs[0].device) for hidden in inputs], dim=1)


def normalise(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden.float(), hidden.shape[-1:]).nan_to_num(0.0, 0.0, 0.0)
