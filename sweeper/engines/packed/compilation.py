"""Runs a chain of small steps as one kernel on a GPU, where each would pass over memory again."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from sweeper.core.errors import first_line

log = logging.getLogger(__name__)

DEVICES = {"cuda"}
"""On a CPU the products take nearly all the time, and compiling would only delay the start."""

_MOST_VARIANTS = 128  # each card, and each pass with gradients or a prefix, has its own

P = ParamSpec("P")
T = TypeVar("T")


class _CompiledFunction(Generic[P, T]):
    def __init__(self, function: Callable[P, T]) -> None:
        self._plain = function
        self._compiled: Callable[P, T] | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        first: Any = args[0]
        if first.device.type not in DEVICES:
            return self._plain(*args, **kwargs)
        if self._compiled is None:
            config: Any = torch._dynamo.config
            config.recompile_limit = max(config.recompile_limit, _MOST_VARIANTS)
            self._compiled = torch.compile(self._plain, dynamic=True)
        try:
            return self._compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:  # such as a host with no compiler
            log.warning("Cannot fuse a step of the model, so it is slower: %s", first_line(error))
            self._compiled = self._plain
        return self._plain(*args, **kwargs)


_compile_once = cache(_CompiledFunction)


def compile_on_gpu(function: Callable[P, T]) -> Callable[P, T]:
    """The function, compiled where its first argument is a tensor on a GPU."""
    return _compile_once(function)
