"""Joins a Ray cluster, or starts a private one that talks to nothing but loopback."""

import logging
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import ray
from ray._private import ray_constants

from actors import logs, reaper
from sweeper.core.errors import InputError, first_line
from sweeper.store.folder import LocalFolder, open_folder

OBJECT_STORE_BYTES = 256 << 20  # tasks are tiny
ONLY_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # 0 gives Ray 127.0.0.1, on Linux too
IN_OUR_IMAGE = "SWEEPER_CONTAINER"
_LONGEST_TEMPORARY_FOLDER = 20  # Ray's sockets lie below it, and their paths are limited
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it sees


@dataclass(frozen=True)
class WorkerEnv:
    """What a replica takes over from the driver's process."""

    environment: Mapping[str, str] = field(default_factory=dict)
    path: tuple[str, ...] = field(default_factory=lambda: tuple(map(os.path.abspath, sys.path)))
    """Where a search of the user's own may lie."""


def find_address(address: str | None) -> str | None:
    """Find the cluster to join, or None for a private Ray. `ray job submit` sets RAY_ADDRESS."""
    if ray.is_initialized():
        return "auto"
    address = address or os.environ.get("RAY_ADDRESS") or None
    return None if address == "local" else address


def has_resources(cpus: int, gpus: int) -> bool:
    resources = ray.cluster_resources()
    return bool(resources.get("CPU", 0) >= cpus and resources.get("GPU", 0) >= gpus)


def count_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


def read_log_tail(pattern: str, size: int) -> str:
    """Read the end of one of Ray's logs on this node; empty if it is elsewhere."""
    with suppress(OSError, StopIteration, AttributeError):  # a client has no node
        folder = Path(ray._private.worker._global_node.get_logs_dir_path())
        with (path := next(folder.glob(pattern))).open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read().decode(errors="replace")
    return ""


def check_outlives_job(out: str) -> None:
    """Refuse a run folder that would be deleted with the Ray job or its container."""
    folder = open_folder(out)
    if not isinstance(folder, LocalFolder):
        return
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if "runtime_resources" in folder.path.resolve().parts or (
        submitted and not folder.path.is_absolute()
    ):
        raise InputError(
            f"--out {out} lies in the Ray job's temporary working directory, and would be "
            "deleted with it. Give an absolute path on a shared mount, or s3://... or gs://..."
        )
    path = folder.path.resolve()
    if os.environ.get(IN_OUR_IMAGE) and not any(map(os.path.ismount, [path, *path.parents][:-1])):
        raise InputError(
            f"--out {out} lies inside the container, and would be deleted with it. Give a path "
            "on a mounted volume, or s3://... or gs://..."
        )


@contextmanager
def join(address: str) -> Iterator[None]:
    """Connect to a cluster for the length of the block."""
    if ray.is_initialized():  # the caller's own connection, which stays open
        yield
        return
    _check_listening(address)
    try:
        with _add_variables(logs.choose_limits()):  # the driver has a log of its own
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {first_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _add_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of the variables that this process lacks, for the length of the block."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _check_listening(address: str) -> None:
    """Refuse an address at which no cluster answers."""
    # Ray itself would keep trying for minutes.
    if address.startswith(("http://", "https://")):
        raise InputError(
            f"{address} is a dashboard's address. Use it with 'ray job submit', or give the "
            "head's HOST:PORT."
        )
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if host and port.isdigit():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise InputError(f"No Ray cluster answers at {address}: {first_line(error)}.") from None


@contextmanager
def private(cpus: int, gpus: int) -> Iterator[WorkerEnv]:
    """Start a Ray on this machine that lasts as long as the block."""
    worker_env = WorkerEnv({"HOME": str(Path.home())})
    with start_reaper() as environment:
        try:
            with _start_quietly(environment):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            yield worker_env
        finally:
            ray.shutdown()


@contextmanager
def _start_quietly(environment: Mapping[str, str]) -> Iterator[None]:
    """Set the variables that Ray's processes inherit, and put this process's own back afterwards."""
    saved, had_cluster = dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER
    try:
        os.environ.update(environment)
        ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read ONLY_LOOPBACK when it was imported
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = had_cluster
        for name in os.environ.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved)


@contextmanager
def start_reaper() -> Iterator[dict[str, str]]:
    """Give the variables for a quiet Ray whose processes and files go when this block or process ends."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    # Slurm passes on the login node's variables, whose folders a compute node may lack.
    is_usable = len(parent) <= _LONGEST_TEMPORARY_FOLDER and os.access(parent, os.W_OK)
    home = tempfile.mkdtemp(prefix="sweeper-", dir=parent if is_usable else "/tmp")
    # SPT_NOENV keeps a process's variables readable after it has set its title.
    marks = {reaper.MARK: home, "SPT_NOENV": "1", "RAY_TMPDIR": home}
    command = [sys.executable, "-P", reaper.__file__, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield make_quiet_environment(Path(home)) | logs.choose_limits() | marks


def make_quiet_environment(home: Path) -> dict[str, str]:
    """Return the variables under which a Ray head contacts nothing. It prepares `home`."""
    # Without this file in its HOME, a head asks the cloud metadata addresses who hosts it.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    environment = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        ONLY_LOOPBACK: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # it reports even that they are off
        "RAY_GRAFANA_HOST": "DISABLED",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    }
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        token_file = Path.home() / ".ray" / "auth_token"
        environment["RAY_AUTH_TOKEN"] = (
            token_file.read_text().strip() if os.access(token_file, os.R_OK) else _TOKEN
        )
    return environment
