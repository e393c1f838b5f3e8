"""Where a run's model and inputs lie on this machine. A run folder is published, so it cannot say."""

import json
import logging
import os
import re
from collections.abc import Mapping

from sweeper.store.folder import Folder, describe_error, open_folder

log = logging.getLogger(__name__)

# A run id names a file here, and may come from a stranger's folder.
_RUN_ID = re.compile("[0-9a-f]+")


def remember_paths(run_id: str, paths: Mapping[str, str]) -> None:
    """Note a run's paths, by dotted job key, outside its folder."""
    try:
        if paths and _RUN_ID.fullmatch(run_id) and paths != recall_paths(run_id):
            _open_state_folder().write(f"{run_id}.json", json.dumps(paths).encode())
    except OSError as error:
        log.warning(
            "Cannot note this run's paths in %s: %s. To resume it from its folder alone, give "
            "them again.",
            _open_state_folder(),
            describe_error(error),
        )


def recall_paths(run_id: str) -> dict[str, str]:
    """Return a run's paths. There are none for a run that this user has not worked on here."""
    if not _RUN_ID.fullmatch(run_id):
        return {}
    try:
        return dict(json.loads(_open_state_folder().read(f"{run_id}.json")))
    except (OSError, ValueError):
        return {}


def _open_state_folder() -> Folder:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return open_folder(f"{state}/reachability-sweeper/paths")
