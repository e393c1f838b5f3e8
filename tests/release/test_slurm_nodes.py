"""What the batch script gives the replicas, on a real Slurm of two nodes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, write_pairs
from tests.support.ray_heads import BIN

LOOPBACK = ROOT / "scripts/loopback-only"

# Each replica notes what it sees, and waits until one on the other node has too.
_SEARCH = """
import json, os, time
from pathlib import Path
import huggingface_hub, ray
from ray._private.authentication.authentication_utils import is_token_auth_enabled

def look(context):
    seen = Path(os.environ["SEEN"])
    (seen / os.environ["SLURMD_NODENAME"]).write_text(json.dumps({
        "logs": ray._private.worker._global_node.get_logs_dir_path(),
        "own": os.environ["RAY_TMPDIR"],
        "asks_for_token": is_token_auth_enabled(),
        "login": huggingface_hub.get_token(),
        "cache": huggingface_hub.constants.HF_HUB_CACHE,
        "rotates": "RAY_ROTATION_MAX_BYTES" in os.environ,
    }))
    while len(list(seen.iterdir())) < 2:
        time.sleep(0.1)
    return None
    yield
"""


def test_each_node_has_its_own_folder_a_token_and_the_users_login(tiny, tmp_path, family):
    if not shutil.which("slurmctld") or subprocess.run([LOOPBACK, "true"]).returncode:
        pytest.skip("needs Slurm, munge and root (docs/development.md)")
    (tmp_path / "mine.py").write_text(_SEARCH)
    (job := tmp_path / "job.yaml").write_text(
        f"{{model: {tiny}, pairs: {write_pairs(tmp_path / 'p.jsonl', 8)}, out: {tmp_path}/run, "
        "ladder: [{method: 'mine:look', k: 1}]}"
    )
    (seen := tmp_path / "seen").mkdir()
    (login := tmp_path / "home/.cache/huggingface/token").parent.mkdir(parents=True)
    login.write_text("made-up")
    for name in ("HF_HOME", "HF_TOKEN", "HF_TOKEN_PATH", "XDG_CACHE_HOME"):
        family.environment.pop(name, None)
    (exports,) = re.findall(r"^export (HF_.*)", (ROOT / "docs/cluster.md").read_text(), re.M)
    exports = exports.replace("/scratch/$USER", str(tmp_path))
    family.environment |= dict(re.findall(r"(HF_\w+)=(\S+)", exports)) | {
        "PATH": f"{BIN}:{family.environment['PATH']}",
        "HOME": str(tmp_path / "home"),
        "SEEN": str(seen),
        "RAY_AUTH_MODE": "disabled",
        "RAY_TMPDIR": "/only/on/login",
    }
    slurm = (LOOPBACK, "env", "-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", sys.executable, "-m")
    words = ("--nodes=2", "--cpus-per-task=1", "--mem=4G", ROOT / "deploy/sweeper.sbatch")
    done = family.run(*slurm, "tests.support.slurm", family.scratch, *words, "run", job)
    assert "JobState=COMPLETED" in done.stdout, Path(family.scratch, "job.out").read_text()
    nodes = [json.loads(path.read_text()) for path in seen.iterdir()]
    assert len({node["own"] for node in nodes}) == 2
    for node in nodes:
        assert Path(node["logs"]).is_relative_to(node["own"])
        assert not Path(node["own"]).exists()
        assert Path(node["cache"]).is_relative_to(tmp_path / "models")
        assert (node["asks_for_token"], node["login"], node["rotates"]) == (True, "made-up", True)
