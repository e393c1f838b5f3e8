"""Machines and folders that are not as the developer's are."""

import sys
from pathlib import Path

import pytest
import torch

from sweeper import InputError, open_run
from sweeper.model import cuda
from tests.support.helpers import ROOT, write_pairs


@pytest.mark.lengthy
def test_a_users_own_modules_do_not_break_a_run_which_leaves_no_files(tiny, tmp_path, family):
    (tmp_path / "actors").mkdir()
    for name in ("jobs.py", "bounds.py", "actors/__init__.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong one')\n")
    family.environment |= {"PYTHONPATH": f"{tmp_path}:{ROOT}", "RAY_TMPDIR": family.scratch}
    family.environment["SLURM_JOB_NUM_NODES"] = "3"
    flags = ("--model", tiny, "--pairs", write_pairs(tmp_path / "p.jsonl", 3), "--budget", 200)
    done = family.run(sys.executable, "-m", "sweeper", "run", *flags, "--out", "run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert open_run(tmp_path / "run").status()["ended"] == "done"
    assert "Slurm has allocated 3 nodes, and this run uses 1" in done.stderr
    assert not list(Path(family.scratch).iterdir())


def test_reading_a_run_needs_nothing_of_unix(tmp_path, family):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['fcntl', 'pwd', 'resource', 'termios'])); "
    )
    code += "from sweeper.__main__ import main; main()"
    run = ROOT / "tests/fixtures/format-2"
    for command in (("status", run), ("report", run, "--out", tmp_path)):
        done = family.run(sys.executable, "-c", code, *command)
        assert done.returncode == 0, done.stderr


def _old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")


@pytest.mark.parametrize(
    ("built", "has_driver", "visible", "capability", "cause"),
    [
        (None, True, "0", None, "built without CUDA"),
        ("13.0", False, "0", None, "container runtime"),
        ("13.0", True, "", None, "hides every GPU"),
        ("13.0", True, "0", None, "driver on your system is too old"),
        ("13.0", True, "0", (7, 0), "no kernels for the V100"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_its_cause(
    monkeypatch, tmp_path, warnings, built, has_driver, visible, capability, cause
):
    monkeypatch.setattr(torch.version, "cuda", built)
    monkeypatch.setattr(cuda, "_DRIVER", tmp_path if has_driver else tmp_path / "absent")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "init", _old_driver)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    with pytest.raises(InputError, match=cause):
        cuda.wants_cuda("cuda")
    assert not cuda.wants_cuda("auto")
    assert [cause in line for line in warnings()] == ([True] if has_driver and visible else [])
