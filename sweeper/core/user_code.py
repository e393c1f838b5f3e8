"""Imports the user's own searches and judges, and tells one version of a function from another."""

import dis
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from sweeper.core.errors import InputError, first_line

_CONSTANTS = (str, bytes, int, float, type(None))
_CHANGES = {"append", "add", "extend", "insert", "update", "setdefault", "pop", "clear", "remove"}


def find_function(name: str, search_path: str | None) -> Callable[..., Any]:
    """`module:function` is looked for in `search_path`, then as Python looks for any module."""
    module, _, function = name.partition(":")
    file = Path(search_path or "", *module.split(".")).with_suffix(".py")
    source = file.read_bytes() if search_path and file.is_file() else None
    named: Callable[..., Any] = getattr(_import(module, search_path, file, source), function)
    return named


def import_for_key(key: str, name: str, search_path: str | None) -> Callable[..., Any]:
    """The same for a job key, so that whatever goes wrong is an `InputError`."""
    try:
        return find_function(name, search_path)
    except Exception as error:  # importing runs the user's module
        is_absent = getattr(error, "name", None) == name.partition(":")[0]
        hint = ". If it is elsewhere, add --set search_path=FOLDER." if is_absent else ""
        refusal = InputError(f"{key}: cannot import '{name}': {first_line(error)}{hint}")
        frames = traceback.extract_tb(error.__traceback__)
        if start := next((i for i, frame in enumerate(frames) if frame.name == "<module>"), 0):
            refusal.add_note("".join(traceback.format_list(frames[start:])))
        raise refusal from None


@cache
def _import(name: str, search_path: str | None, file: Path, source: bytes | None) -> ModuleType:
    # The module may import others that lie beside it.
    sys.path += [path for path in (os.getcwd(), search_path) if path and path not in sys.path]
    importlib.invalidate_caches()
    if source is None:
        return importlib.import_module(name)
    # Under a name of its own, since two jobs in one process may each have a my_search.py.
    spec = importlib.util.spec_from_file_location(f"{name}_{abs(hash((file, source))):x}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec"), vars(module))  # cached bytecode can miss a quick edit
    return module


def hash_source(function: Callable[..., Any]) -> str:
    """Hash a function's source, with the constants and the helpers that it uses.

    Outside a script or a notebook, the source is that of its whole module.
    """
    return hashlib.sha256("\0".join(_describe(function, set())).encode()).hexdigest()[:16]


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    """Yield what stands for a value in the hash. Nothing does for a model, say."""
    parts: list[Any] = []
    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, re.Pattern):
        parts = [value.pattern, value.flags]
    elif isinstance(value, tuple | frozenset):
        parts = list(value) if isinstance(value, tuple) else sorted(value, key=repr)
    elif isinstance(value, list | set | dict) and id(value) not in seen:
        seen.add(id(value))
        items = value.items() if isinstance(value, dict) else value
        parts = sorted(items, key=repr) if isinstance(value, set) else list(items)
    elif id(value) not in seen and callable(value):
        seen.add(id(value))
        if isinstance(value, partial):
            parts = [value.func, value.args, tuple(value.keywords.items())]
        elif isinstance(value, MethodType):
            state = getattr(value.__self__, "__dict__", {}).values()
            parts = [value.__func__, *_drop_notes(value.__func__, state)]
        elif isinstance(value, FunctionType):
            yield _read_source(value)
            parts = _drop_notes(value, _list_inputs(value))
        else:
            parts = [getattr(value, "__wrapped__", value.__call__)]
    for part in parts:
        yield from _describe(part, seen)


def _drop_notes(function: Callable[..., Any], values: Iterable[Any]) -> list[Any]:
    """Leave out the lists, sets and dicts of a function that changes any, as it may keep notes."""
    codes = list(_list_codes(function.__code__)) if isinstance(function, FunctionType) else []
    steps = (step for code in codes for step in dis.get_instructions(code))
    changes = any(step.opname == "STORE_SUBSCR" for step in steps)
    changes |= any(_CHANGES & {*code.co_names} for code in codes)
    return [value for value in values if not (changes and isinstance(value, list | set | dict))]


def _read_source(function: FunctionType) -> str:
    file = Path(function.__globals__.get("__file__") or "")
    if function.__module__ != "__main__" and file.is_file():
        return file.read_text(encoding="utf-8", errors="replace")
    try:
        return inspect.getsource(function)
    except OSError:  # it was typed at a prompt
        codes = _list_codes(function.__code__)
        return repr(
            [(code.co_code, code.co_names, [*_describe(code.co_consts, set())]) for code in codes]
        )


def _list_inputs(function: FunctionType) -> list[Any]:
    """The defaults, closure and globals that it only reads. Other modules' functions are left out."""
    codes = list(_list_codes(function.__code__))
    steps = [step for code in codes for step in dis.get_instructions(code)]
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    named = dict(inspect.getclosurevars(function).nonlocals)
    if function.__module__ == "__main__":
        names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        used = {name: function.__globals__.get(name) for name in names}
        named |= {
            name: value
            for name, value in used.items()
            if not callable(value) or getattr(value, "__module__", None) == "__main__"
        }
    read = [value for name, value in named.items() if name not in written]
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *read]


def _list_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_codes(constant)
