"""The batch script on a real Slurm, and keeping to an allocation."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from actors import resources
from sweeper import InputError, Job, open_run
from sweeper.model.hardware import GIB, Footprint
from tests.support.helpers import ROOT, replica_spec, write_pairs
from tests.support.ray_heads import BIN
from tests.test_jobs import PANEL

LOOPBACK = ROOT / "scripts/loopback-only"

# The first time round, it brings the time limit forward to where Slurm sends its warning.
_SEARCH = """
import os, subprocess, time

def linger(context):
    if "SLURM_RESTART_COUNT" not in os.environ and context.after[0] % 2:
        job = os.environ["SLURM_JOB_ID"]
        subprocess.run(["scontrol", "update", f"JobId={job}", "TimeLimit=30"], check=True)
        time.sleep(1000)
    return None
    yield
"""


@pytest.mark.slow
def test_a_job_on_two_nodes_meets_its_time_limit_and_finishes_after_a_requeue(
    tiny, tmp_path, family
):
    if not shutil.which("slurmctld") or subprocess.run([LOOPBACK, "true"]).returncode:
        pytest.skip("needs Slurm, munge and root (docs/development.md)")
    (tmp_path / "mine.py").write_text(_SEARCH)
    (job := tmp_path / "job.yaml").write_text(
        f"{{model: {tiny}, pairs: {write_pairs(tmp_path / 'p.jsonl', 8)}, out: {tmp_path}/run, "
        "runtime: {commit_seconds: 999}, ladder: [{method: 'mine:linger', k: 1}]}"
    )
    family.environment["PATH"] = f"{BIN}:{family.environment['PATH']}"
    words = ("--nodes=2", "--cpus-per-task=1", "--mem=4G", "--time=90", "--signal=B:USR1@1800")
    slurm = (LOOPBACK, "env", "-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", sys.executable, "-m")
    slurm = (*slurm[:4], f"RAY_TMPDIR={family.scratch}", *slurm[4:])
    script = (ROOT / "deploy/sweeper.sbatch", "run", job)
    done = family.run(*slurm, "tests.support.slurm", family.scratch, *words, *script)
    assert done.returncode == 0, done.stderr
    with open(f"{family.scratch}/job.out") as file:
        before, _, after = (said := file.read()).partition("requeuing job")
    assert ("JobState=COMPLETED" in done.stdout, "Restarts=1" in done.stdout) == (True, True), said
    assert "2 replica(s)" in before
    assert "Stopped. What was finished is stored" in before
    assert "Slurm has allocated" not in said
    assert "8/8 pairs" in after
    assert not list(Path(family.scratch).glob("sweeper-*"))
    run = open_run(tmp_path / "run")
    assert (run.status()["ended"], run.attempts().height) == ("done", 16)
    # With commits this rare, only the warning can have stored a part before the last.
    assert len(list((tmp_path / "run/attempts").iterdir())) == 2


@pytest.fixture
def size(monkeypatch):
    """On a machine of 64 cores and 512 GiB."""
    monkeypatch.setattr(resources, "get_num_cpus", lambda: 64)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resources, "get_system_memory", lambda: 512 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500 * GIB))

    def sized(choose=resources.size_local_pool, **slurm):
        for name, value in slurm.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        footprint = Footprint(PANEL["huggyllama/llama-7b"], "bfloat16")
        job = Job(device="cpu")
        pool = choose(replica_spec(job, footprint, "torch"))
        return pool.replicas, pool.cpus

    return sized


def test_sizing_keeps_to_the_allocation(size):
    assert size() == (16, 4)
    assert size(CPUS_ON_NODE=6) == (6, 1)
    assert size(MEM_PER_CPU=7000) == (2, 3)
    with pytest.raises(InputError, match="offers 8 GiB"):
        size(MEM_PER_NODE=8192)


def test_replicas_on_a_clusters_cores_keep_to_each_nodes_memory(size, monkeypatch):
    node = {"Alive": True, "Resources": {"CPU": 8, "memory": 40 * GIB}}
    monkeypatch.setattr(resources.ray, "nodes", lambda: [node] * 3)
    monkeypatch.setattr(resources.ray, "cluster_resources", dict)
    assert size(resources.size_cluster_pool) == (6, 4)


def test_several_nodes_are_sized_by_their_real_cards_and_idle_ones_are_named(monkeypatch, caplog):
    node = {"Alive": True, "Resources": {"CPU": 8, "GPU": 4}}
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setattr(resources.ray, "nodes", lambda: [node] * 2)
    monkeypatch.setattr(resources.ray, "cluster_resources", lambda: {"GPU": 8.0})
    monkeypatch.setattr(resources, "local_card_bytes", lambda: 15 * GIB)
    monkeypatch.setattr(logging.getLogger("actors"), "propagate", True)
    footprint = Footprint(PANEL["huggyllama/llama-7b"], "bfloat16")
    pool = resources.size_cluster_pool(replica_spec(Job(replicas=2), footprint, "torch"))
    assert pool.gpus == 2
    assert "allocated 8 GPUs, and this run's replicas use 4" in caplog.text
