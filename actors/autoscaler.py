"""What is asked of an autoscaler, and what it says. A cluster may have none."""

import re
import time
from contextlib import suppress
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status

from actors.cluster import read_log_tail
from sweeper.model.hardware import LARGEST_GROUP

LEAST_GPUS = "sweeper-least-gpus"
"""A node with this label takes only replicas of at least so many GPUs."""
_LOOK_SECONDS = 3


def make_selector(gpus: int) -> dict[str, str]:
    """Select the nodes that are not kept for larger replicas than this."""
    # Ray would rather fill one large node than several small ones, and never falls back.
    larger = ",".join(map(str, range(gpus + 1, LARGEST_GROUP + 1)))
    return {LEAST_GPUS: f"!in({larger})"} if larger else {}


def explain_wait() -> str:
    """Return a sentence on why a replica has no node yet, or nothing."""
    with suppress(Exception):  # a courtesy, which must never end a run
        status = _fetch_status()
        news = [
            *_find_last_refusal(),
            *(f"{node.ray_node_type_name} failed to launch" for node in status.failed_launches),
            *(f"{node.ray_node_type_name} is being launched" for node in status.pending_launches),
            *(
                f"{node.ray_node_type_name} is starting: {node.details}"
                for node in status.pending_nodes
            ),
        ]
        if news:
            return (
                f" The autoscaler says: {' '.join('; '.join(dict.fromkeys(news)).split())[:1000]}"
            )
    return ""


class LaunchWatch:
    """Ray replaces a node whose set-up fails, without end, and each of them is paid for."""

    def __init__(self) -> None:
        self._joined: set[str] = set()
        self._seen: set[str] = set()
        self._excused: set[str] = set()
        self._failed, self._look_at = 0, 0.0

    def count_failures_in_a_row(self) -> int:
        """Count the nodes that have come and gone since one last joined."""
        if time.monotonic() < self._look_at:
            return self._failed
        self._look_at = time.monotonic() + _LOOK_SECONDS
        with suppress(Exception):  # a cluster may have no autoscaler
            starting = {node.instance_id for node in _fetch_status().pending_nodes}
            nodes = {node["NodeID"] for node in ray.nodes()}
            if nodes - self._joined:  # the autoscaler may still list the new node as starting
                self._seen, self._excused = set(), starting
            self._joined = nodes
            self._seen |= starting - self._excused
            self._failed = len(self._seen - starting)
        return self._failed


def _fetch_status() -> Any:
    return get_cluster_status(ray.get_runtime_context().gcs_address, timeout=2)


def _find_last_refusal() -> list[str]:
    """Find why the cloud last refused to launch a node."""
    # The cloud's own words are only in the autoscaler's log, which a driver on the head can read.
    text = read_log_tail("monitor.log", 1 << 16)
    return re.findall(r"Failed to launch \d+ nodes of type \S+: .*", text)[-1:]
