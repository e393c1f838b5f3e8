"""Where a run's model and inputs lie on this machine. A run folder is published, so it cannot say."""

import json
import logging
import os
import re
from collections.abc import Mapping

from sweeper.store.folder import Folder, open_folder, reason

log = logging.getLogger(__name__)

# A run id names a file here, and may come from a stranger's folder.
_RUN_ID = re.compile("[0-9a-f]+")


def remember(run_id: str, paths: Mapping[str, str]) -> None:
    """`paths` are by dotted job key."""
    try:
        if paths and _RUN_ID.fullmatch(run_id) and paths != recall(run_id):
            _folder().write(f"{run_id}.json", json.dumps(paths).encode())
    except OSError as error:
        log.warning(
            "Cannot note this run's paths in %s: %s. To resume it from its folder alone, give "
            "them again.",
            _folder(),
            reason(error),
        )


def recall(run_id: str) -> dict[str, str]:
    """Empty for a run that this user has not worked on here."""
    if not _RUN_ID.fullmatch(run_id):
        return {}
    try:
        return dict(json.loads(_folder().read(f"{run_id}.json")))
    except (OSError, ValueError):
        return {}


def _folder() -> Folder:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return open_folder(f"{state}/reachability-sweeper/paths")
