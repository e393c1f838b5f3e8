"""Replaces attributes of a model or a library for the length of one pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]
"""An object, the name of one of its attributes, and the value to give it."""

_INHERITED = object()


@contextmanager
def patch_attributes(patches: Sequence[Patch]) -> Iterator[None]:
    originals = [(owner, name, vars(owner).get(name, _INHERITED)) for owner, name, _ in patches]
    try:
        for owner, name, value in patches:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in originals:
            if value is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
