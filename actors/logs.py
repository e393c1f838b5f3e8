"""Bounds Ray's logs, which would otherwise grow with every replica that dies."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import ray

DEAD_REPLICAS_KEPT = 8
_LIMITS = {
    # Ray's own limits let each process keep 3 GB.
    "RAY_ROTATION_MAX_BYTES": "1000000",
    "RAY_ROTATION_BACKUP_COUNT": "1",
    # Those do not cover the files of events, which only the dashboard reads.
    "RAY_event_log_reporter_enabled": "0",
}


def choose_limits() -> dict[str, str]:
    """Return the variables that bound the logs of Ray's lasting processes. The user's own win."""
    return {name: os.environ.get(name, value) for name, value in _LIMITS.items()}


def set_up_replica() -> None:
    """Prepare a new replica's logs, in its own process, and make room for them."""
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    worker = ray.get_runtime_context().get_worker_id()
    _write_errors_directly(logs, worker)
    _prune_dead_replicas(logs, worker)


def _write_errors_directly(logs: Path, worker: str) -> None:
    # To rotate it, Ray passes standard error through a thread, which a crash ends with its last
    # words unwritten.
    with (
        suppress(OSError, StopIteration),
        next(logs.glob(f"worker-{worker}-*.err")).open("ab") as file,
    ):
        os.dup2(file.fileno(), 2)


def _prune_dead_replicas(logs: Path, worker: str) -> None:
    """Delete the logs of this node's dead replicas, but for the last few.

    Ray never deletes a worker's logs. A cluster may be shared, so each replica leaves a mark, and
    only the logs of marked workers go.
    """
    marks = logs / "sweeper-replicas"
    with suppress(OSError):  # a full disk, or another replica at the same work: the next catches up
        marks.mkdir(exist_ok=True)
        (marks / f"{worker}_{os.getpid()}.alive").touch()
        for mark in marks.glob("*.alive"):
            if not psutil.pid_exists(int(mark.stem.partition("_")[2])):
                # Marks go by the time of death, since a driver may have yet to read the last words.
                os.utime(mark)
                mark.rename(mark.with_suffix(".dead"))
        dead = sorted(marks.glob("*.dead"), key=lambda mark: mark.stat().st_mtime_ns)
        for mark in dead[:-DEAD_REPLICAS_KEPT]:
            _delete_worker_logs(logs, *mark.stem.split("_"))
            mark.unlink(missing_ok=True)


def _delete_worker_logs(logs: Path, worker: str, pid: str) -> None:
    # Ray moves some of them to `old`, and names the files of events by the process alone.
    for pattern in (f"*-{worker}[-_]*", f"old/*-{worker}-*", f"*events/event_*_{pid}.log"):
        for path in logs.glob(pattern):
            path.unlink(missing_ok=True)
