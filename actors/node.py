"""One node of a Ray cluster that lasts as long as a Slurm job. See deploy/sweeper.sbatch."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import ray
from huggingface_hub.constants import HF_HOME
from ray._raylet import GcsClient

from actors import cluster, resources

_START_SECONDS = 300


def serve(address: str) -> int:
    """Run this node until it is told to stop. The first of Slurm's tasks is the head."""
    ports = ["dashboard-agent-listen-port"]
    if os.environ["SLURM_PROCID"] == "0":
        role = ["--head", f"--port={address.rpartition(':')[2]}", "--include-dashboard=false"]
        ports.append("ray-client-server-port")
    else:
        role = [f"--address={address}"]
        _wait_for(lambda: _is_listening(address), f"No Ray head answered at {address}")
    # Other jobs may share the machine, so no port is fixed.
    options = [
        f"--{name}={port}" for name, port in zip(ports, _find_free_ports(len(ports)), strict=True)
    ]
    options += ["--min-worker-port=0", "--max-worker-port=0", "--disable-usage-stats", "--block"]
    options += [
        f"--num-cpus={resources.count_cores()}",
        f"--memory={resources.measure_free_memory()}",
    ]
    options += [f"--object-store-memory={cluster.OBJECT_STORE_BYTES}"]
    for ending in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(ending, lambda *_: sys.exit(0))
    with cluster.start_reaper() as environment:
        environment[cluster.ONLY_LOOPBACK] = "1"
        # A worker would take the head's folder, which its own node may lack and nobody would delete.
        options.append(f"--temp-dir={environment['RAY_TMPDIR']}/ray")
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", *role, *options]
        environment["HF_HOME"] = HF_HOME  # which would move with the private HOME
        return subprocess.call(command, env=os.environ | environment, stdout=subprocess.DEVNULL)


def await_all(address: str) -> None:
    """Wait until every node of the Slurm job has joined."""
    # A run fills the cluster as it finds it, so it must not start before the last node.
    _wait_for(lambda: _is_listening(address), f"No Ray head answered at {address}")

    def have_joined() -> bool:
        return len(GcsClient(address=address).get_all_node_info()) >= resources.count_slurm_nodes()

    _wait_for(have_joined, f"Not all {resources.count_slurm_nodes()} nodes joined Ray")


def _wait_for(condition: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"{failure} within {_START_SECONDS} s.")
        time.sleep(1)


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with suppress(OSError), socket.create_connection((host, int(port)), timeout=5):
        return True
    return False


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("address", "serve", "await"))
    action = parser.parse_args().action
    if action == "address":
        print(f"{ray.util.get_node_ip_address()}:{_find_free_ports(1)[0]}")
    elif action == "serve":
        sys.exit(serve(os.environ["RAY_ADDRESS"]))
    else:
        await_all(os.environ["RAY_ADDRESS"])


if __name__ == "__main__":
    main()
