"""Keeps a machine's paths and names out of what is made to be published."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import PurePath
from typing import Any

PATH_KEYS = ("model", "pairs.file", "pairs.corpus", "pairs.dataset.path")
"""The job keys that can name a run's inputs on this machine."""

_FOLDERS = re.compile(r"(?<![\w./:<~+*)\]}-])(?:file://|~|\.\.)?/(?:[^\s/'\"`]+/)+(?=[^\s/])")
_QUOTED_FOLDERS = re.compile(r"(?<=['\"])/[^'\"\n]+/(?=[^'\"\n/]+/?['\"])")  # may hold spaces
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
# An error from another process can quote that process's traceback, whose frames are indented.
_TRACEBACK = re.compile(
    r'(?:Traceback \(most recent call last\):|^ +File ".*)(?:\n[ \t].*)*\n?', re.M
)


def is_local(name: str) -> bool:
    """Whether a model's or a data set's name is a folder's path, and not an id on the hub."""
    return name.startswith(("/", ".", "~")) or os.path.isdir(name)


def section_of(keys: dict[str, Any], dotted: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a dotted key, or an empty one, and the key's name in it."""
    *parents, name = dotted.split(".")
    for parent in parents:
        keys = keys.get(parent) or {}
    return keys, name


def public_path(path: str) -> str:
    """A local path cut down to its last name. The `./` in front tells it from a hub id."""
    return f"./{PurePath(path).name}"


def public_ladder(ladder: Any) -> Any:
    """A ladder, or a part of one, with the absolute paths among its parameters cut short."""
    if isinstance(ladder, dict):
        return {key: public_ladder(part) for key, part in ladder.items()}
    if isinstance(ladder, list):
        return list(map(public_ladder, ladder))
    is_path = isinstance(ladder, str) and os.path.isabs(ladder) and ladder.strip("/")
    return public_path(ladder) if is_path else ladder


def redact(message: str) -> str:
    """An error's text with paths cut to their last name, and no host's or user's name.

    It is not for a user's own text, such as a state, which must stay as it is.
    """
    message = _FOLDERS.sub("./", _QUOTED_FOLDERS.sub("./", message))
    host = socket.gethostname()
    names = dict.fromkeys((host, host.partition(".")[0]), "[host]")
    with suppress(OSError, KeyError, ImportError):  # the user may have no name, as in a container
        names[getpass.getuser()] = "[user]"
    for name, mark in names.items():
        message = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", mark, message)
    return _ADDRESS.sub("[host]", message)


def redact_error(error: str) -> str:
    """Return an error's text with no traceback, path, host name or user name."""
    return redact(_TRACEBACK.sub("", error)).strip()
