"""Takes a machine's paths and names out of what a report quotes from a run folder."""

import os
import re
from typing import Any

from sweeper.core.privacy import public_path, redact
from sweeper.store.manifest import Manifest

# An error from another process can quote that process's traceback, whose frames are indented.
_TRACEBACK = re.compile(
    r'(?:Traceback \(most recent call last\):|^ +File ".*)(?:\n[ \t].*)*\n?', re.M
)
_LEASE_HOLDER = re.compile(r"(process \d+ on )[\w.-]*\w")


def public_error(error: str) -> str:
    """An error's text with no traceback, path, host name or user name."""
    return redact(_LEASE_HOLDER.sub(r"\1[host]", _TRACEBACK.sub("", error))).strip()


def public_ladder(ladder: Any) -> Any:
    """A ladder, or a part of one, with the absolute paths among its parameters cut short."""
    if isinstance(ladder, dict):
        return {key: public_ladder(part) for key, part in ladder.items()}
    if isinstance(ladder, list):
        return list(map(public_ladder, ladder))
    is_path = isinstance(ladder, str) and os.path.isabs(ladder) and ladder.strip("/")
    return public_path(ladder) if is_path else ladder


def public_manifest(manifest: Manifest) -> Manifest:
    """The store cuts the paths that it knows of, but cannot know those of a user's own search."""
    job, identity = manifest["job"], manifest["identity"]
    return manifest | {
        "job": job and job | {"ladder": public_ladder(job["ladder"])},
        "identity": identity | {"strategy": public_ladder(identity["strategy"])},
    }
