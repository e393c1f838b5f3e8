"""Real Ray heads on loopback. They are silenced, and end with their family of processes."""

import json
import os
import secrets
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from ray.autoscaler._private.fake_multi_node import node_provider

from actors.cluster import make_quiet_environment
from sweeper import InputError, open_run
from tests.support.helpers import free_port

BIN = Path(sys.executable).parent
RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def start_head(family, home, *options, port=None, environment=None):
    """Returns its address. From then on, the family's commands can join it."""
    home.mkdir()
    port = port or free_port()
    family.environment |= make_quiet_environment(home)
    family.environment |= {"HF_HOME": HF_HOME, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # In Ray's usual folder, this head would become the one that others' `auto` finds.
    family.environment["RAY_TMPDIR"] = family.scratch
    family.environment["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    ports = ("dashboard-agent-listen-port", "ray-client-server-port")
    subprocess.run(
        [
            *(*RAY, "start", "--head", "--node-ip-address=127.0.0.1", f"--port={port}"),
            *("--object-store-memory=80000000", "--disable-usage-stats", "--min-worker-port=0"),
            *("--max-worker-port=0", *(f"--{name}={free_port()}" for name in ports), *options),
        ],
        env=family.environment | (environment or {}),
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return f"127.0.0.1:{port}"


class OutOfQuota(node_provider.FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *_, **__):
        raise RuntimeError("MaxSpotInstanceCountExceeded")


class NeverJoining(node_provider.FakeMultiNodeProvider):
    """Its machines start no Ray, and are gone a little later."""

    def _create_node_with_resources_and_labels(self, _, tags, *__):
        name = self._next_hex_node_id()
        self._nodes[name] = {"tags": {**tags, "ray-node-status": "setting-up"}}
        threading.Timer(8, self._nodes.pop, [name, None]).start()

    def _terminate_node(self, node):
        pass


def start_autoscaling_head(
    family, home, provider=f"{node_provider.__name__}.FakeMultiNodeProvider"
):
    """Ray's real autoscaler launches up to two local nodes, each with two pretend GPUs."""
    head, port = node_provider.FAKE_HEAD_NODE_ID, free_port()
    empty = ["cluster_synced_files", "initialization_commands", "rsync_exclude", "rsync_filter"]
    empty += [f"{who}setup_commands" for who in ("", "head_", "worker_")]
    empty += [f"{who}_start_ray_commands" for who in ("head", "worker")]
    node = {"CPU": 1, "GPU": 2, "object_store_memory": 80_000_000}
    config = {
        **{key: [] for key in empty},
        **{key: {} for key in ("auth", "docker", "file_mounts")},
        "file_mounts_sync_continuously": False,
        "cluster_name": "fake",
        "max_workers": 2,
        "idle_timeout_minutes": 0.05,
        "upscaling_speed": 1.0,
        "head_node_type": "ray.head.default",
        "provider": {
            "type": "external",
            "module": provider,
            "gcs_address": f"127.0.0.1:{port}",
            "head_node_id": head,
            **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters"), True),
            **dict.fromkeys(("disable_launch_config_check", "launch_multiple"), True),
        },
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": node, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
    }
    (file := home.with_suffix(".json")).write_text(json.dumps(config))
    environment = {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": head,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
    }
    options = ("--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={file}")
    return start_head(family, home, *options, port=port, environment=environment)


def drive(family, job, tokens_per_second, **options):
    return family.start(
        sys.executable,
        "-m",
        "tests.support.faulty_engines",
        json.dumps(job),
        tokens_per_second,
        **options,
    )


def status_of(out):
    with suppress(InputError):
        return open_run(out).status()
    return {"replicas": 0, "replicas_lost": 0}
