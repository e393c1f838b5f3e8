"""What is asked of an autoscaler, and what it says. A cluster may have none."""

import re
from contextlib import suppress
from pathlib import Path

import ray
from ray.autoscaler.v2.sdk import get_cluster_status

from sweeper.model.hardware import LARGEST_GROUP

LEAST_GPUS = "sweeper-least-gpus"
"""A node with this label takes only replicas of at least so many GPUs."""
_LOG_TAIL_BYTES = 1 << 16


def selector(gpus: int) -> dict[str, str]:
    """Ray would rather fill one large node than several small ones, and never falls back."""
    larger = ",".join(map(str, range(gpus + 1, LARGEST_GROUP + 1)))
    return {LEAST_GPUS: f"!in({larger})"} if larger else {}


def report() -> str:
    """A sentence on why a replica has no node yet, or nothing."""
    with suppress(Exception):  # a courtesy, which must never end a run
        status = get_cluster_status(ray.get_runtime_context().gcs_address, timeout=2)
        news = [
            *_last_refusal(),
            *(f"{one.ray_node_type_name} failed to launch" for one in status.failed_launches),
            *(f"{one.ray_node_type_name} is being launched" for one in status.pending_launches),
            *(
                f"{one.ray_node_type_name} is starting: {one.details}"
                for one in status.pending_nodes
            ),
        ]
        if news:
            return (
                f" The autoscaler says: {' '.join('; '.join(dict.fromkeys(news)).split())[:1000]}"
            )
    return ""


def _last_refusal() -> list[str]:
    """The cloud's own words are only in the autoscaler's log, which a driver on the head can read."""
    path = Path(ray._private.worker._global_node.get_logs_dir_path(), "monitor.log")
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
        text = file.read().decode(errors="replace")
        return re.findall(r"Failed to launch \d+ nodes of type \S+: .*", text)[-1:]
    return []
