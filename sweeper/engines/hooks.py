"""Finds what a user has put into a model's forward pass."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module
from transformers import AttentionInterface, PreTrainedModel

# `transformers_modules` holds the code that comes with a checkpoint.
_LIBRARIES = (
    "torch.",
    "transformers.",
    "transformers_modules.",
    "kernels.",
    "accelerate.",
    "peft.",
    "sweeper.engines.",
)
# accelerate's wrapper of `forward` calls `_old_forward`.
_REPLACEABLE = ("forward", "_old_forward", "generate", "prepare_inputs_for_generation")


def find_hooks(modules: Sequence[nn.Module]) -> list[Any]:
    """The user's hooks, global ones too, and each `forward` that no known library wrote.

    Any of them may treat a position, a row or a step of `generate` in a way of its own.
    """
    kinds = dict.fromkeys([type(module) for module in modules])  # far fewer than the modules
    model_kinds = {kind for kind in kinds if issubclass(kind, PreTrainedModel)}
    models = [module for module in modules if type(module) in model_kinds]
    suspects = dict.fromkeys([*models, *find_altered(modules)])
    candidates = [
        *(kind.forward for kind in kinds if not has_library_forward(kind)),
        *every_module._global_forward_pre_hooks.values(),
        *every_module._global_forward_hooks.values(),
        *(code for module in suspects for code in _list_attached(module)),
    ]
    return [code for code in candidates if not _is_from_a_library(code)]


def find_altered(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules that may run more than their class's `forward`, whoever made them so."""
    # Spelt out, since every batch asks about every module.
    return [
        module
        for module in modules
        if (attributes := module.__dict__)["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or "forward" in attributes
        or "generate" in attributes
        or "prepare_inputs_for_generation" in attributes
        or "_hf_hook" in attributes
    ]


def has_global_hooks() -> bool:
    return bool(every_module._has_any_global_hook())


def has_library_forward(kind: type[nn.Module]) -> bool:
    return _is_library_method(kind.forward)


def _list_attached(module: nn.Module) -> Iterator[Any]:
    attributes = vars(module)
    yield from module._forward_pre_hooks.values()
    yield from module._forward_hooks.values()
    yield from (attributes[name] for name in _REPLACEABLE if name in attributes)
    if isinstance(module, PreTrainedModel) and (
        attend := AttentionInterface().get(module.config._attn_implementation or "")
    ):
        yield attend
    if "_hf_hook" in attributes:
        wrapper = attributes["_hf_hook"]
        for part in getattr(wrapper, "hooks", [wrapper]):
            yield from (part.pre_forward, part.post_forward)


@lru_cache(1024)
def _is_library_method(method: Any) -> bool:
    return _is_from_a_library(method)


def _is_from_a_library(code: Any) -> bool:
    while isinstance(code, partial):
        code = code.func
    # Not `__module__`, which `functools.wraps` copies from the library's function to the user's.
    package = getattr(code, "__globals__", {}).get("__name__", "")
    wrapped = getattr(code, "__wrapped__", None)
    return package.startswith(_LIBRARIES) and (wrapped is None or _is_from_a_library(wrapped))
