"""Ray's logs, on real Ray, while replicas are killed again and again."""

import json
import subprocess
import sys

import pytest
from ray import cloudpickle

from actors import pool
from actors.logs import choose_limits
from tests.support.ray_heads import start_head

ROTATE_BYTES = 5000
KILLS, KEPT = 8, 2

# It lists the workers and the logs. A bystander stands for another user's dead worker.
_KILLER = f"""
import json, os, signal, sys
from pathlib import Path
import ray
from actors import cluster, logs
from actors.pool import Pool, PoolSpec
from sweeper.config.job import Runtime

def ask(actor, question):
    return ray.get(actor.__ray_call__.remote(lambda _: question()))

logs.DEAD_REPLICAS_KEPT = {KEPT}
with cluster.join(sys.argv[1]) if sys.argv[1] else cluster.private(1, 0):
    bystander = ray.remote(type("Bystander", (), dict())).remote()
    workers = [ask(bystander, lambda: ray.get_runtime_context().get_worker_id())]
    ray.kill(bystander)
    spec = PoolSpec(replicas=1, cpus=1, gpus=0, loader=None, worker_env=cluster.WorkerEnv())
    for _ in range({KILLS}):
        pool = Pool(spec, Runtime())
        pool.resize(1)
        (replica,) = pool.replicas
        workers.append(ray.get(replica.calls[0])[1])
        os.kill(ask(replica.actor, os.getpid), signal.SIGKILL)
        while not pool.lost:
            list(pool.collect(0.1))
    folder = Path(ray._private.worker._global_node.get_logs_dir_path())
    sizes = dict()
    for path in folder.rglob("*"):
        try:
            sizes[str(path.relative_to(folder))] = path.stat().st_size
        except FileNotFoundError:  # rotated just now
            pass
Path(sys.argv[2]).write_text(json.dumps([workers, sizes]))
"""


@pytest.mark.parametrize("is_private", [True, False], ids=["private", "cluster"])
def test_logs_stop_growing_with_kills(is_private, tmp_path, family):
    small = {"RAY_ROTATION_MAX_BYTES": str(ROTATE_BYTES)}
    family.environment |= small
    address = ""
    if not is_private:
        # Its nodes have the limits, as in the image. With few files open, Ray soon moves the logs
        # of dead workers to `old`.
        limits = choose_limits() | small | {"RAY_LOG_MONITOR_MAX_OPEN_FILES": "4"}
        options = ("--num-cpus=1", "--include-dashboard=false")
        address = start_head(family, tmp_path / "home", *options, environment=limits)
    done = family.run(sys.executable, "-c", _KILLER, address, tmp_path / "found.json")
    assert done.returncode == 0, done.stderr
    (bystander, *replicas), sizes = json.loads((tmp_path / "found.json").read_text())

    def has_logs(worker):
        return any(worker in name and name.endswith(".err") for name in sizes)

    assert has_logs(bystander)
    assert all(map(has_logs, replicas[-KEPT - 1 :]))
    assert not [name for name in sizes for worker in replicas[: -KEPT - 2] if worker in name]
    # What grows with each kill has rotated, and only its last part is kept.
    for log in ("gcs_server.out", "raylet.out", "python-core-driver"):
        parts = [size for name, size in sizes.items() if name.startswith(log)]
        assert len(parts) == 2 and max(parts) < 3 * ROTATE_BYTES, (log, parts)
    assert not sizes.get("events/event_RAYLET.log")


def test_a_worker_needs_no_actors_package_for_its_first_call():
    code = "import pickle, sys; sys.modules['actors'] = None; pickle.load(sys.stdin.buffer)"
    call = cloudpickle.dumps(pool._make_first_call())
    subprocess.run([sys.executable, "-c", code], input=call, check=True)
