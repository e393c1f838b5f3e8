"""Takes a machine's paths and names out of what a report quotes from a run folder."""

import re

from sweeper.core.privacy import redact

# An error from another process can quote that process's traceback, whose frames are indented.
_TRACEBACK = re.compile(
    r'(?:Traceback \(most recent call last\):|^ +File ".*)(?:\n[ \t].*)*\n?', re.M
)


def public_error(error: str) -> str:
    """An error's text with no traceback, path, host name or user name."""
    return redact(_TRACEBACK.sub("", error)).strip()
