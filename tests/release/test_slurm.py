"""The batch script on a real Slurm."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sweeper import open_run
from tests.support.helpers import ROOT, write_pairs
from tests.support.ray_heads import BIN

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
