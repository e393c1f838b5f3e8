"""Whole commands in processes of their own, with the private Ray that they start."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import polars as pl
import pytest

from sweeper import open_run
from tests.support import mock_hub, models
from tests.support.helpers import ROOT, SWEEPER, stored_attempts, wait_for, write_pairs
from tests.support.reports import FIXTURE


def test_a_real_run_survives_kill_and_ctrl_c(tiny, tmp_path, family, ray_cli):
    out, pairs = tmp_path / "run", write_pairs(tmp_path / "p.jsonl", 90)
    family.environment["HF_TOKEN"] = secret = "hf_" + "neverwritten" * 3
    command = [*SWEEPER, "run", "--model", tiny, "--pairs", pairs, "--out", out, "--budget", 1000]
    command += ["--replicas", 1, "--set", "runtime.commit_seconds=0.2"]
    kept, logs = set(), ""
    for ending in (signal.SIGKILL, signal.SIGINT):
        driver = family.start(*command, stderr=subprocess.PIPE, start_new_session=True)
        wait_for(lambda: stored_attempts(out) > len(kept))
        assert json.loads(ray_cli("status", out, "--json").out)["running"]
        assert ray_cli("export", out, "--to", tmp_path / "live.csv").code == 0
        if ending == signal.SIGINT:
            os.killpg(driver.pid, ending)  # as a terminal does
        else:
            assert "in use by a running driver" in ray_cli(*command[3:]).err
            driver.kill()
        logs += driver.communicate()[1]
        assert driver.returncode == (1 if ending == signal.SIGINT else -9)
        wait_for(lambda: not family.alive(), seconds=30)
        assert open_run(out).status()["pending"] > 0
        assert open_run(out).status()["ended"] == ("stopped" if ending == signal.SIGINT else None)
        stored = set(map(repr, open_run(out).attempts().rows()))
        assert kept < stored
        kept.update(stored)

    os.unlink(pairs)
    done = family.run(*SWEEPER, "run", out)
    assert done.returncode == 0, done.stderr
    assert not family.alive()
    assert "ε(k)" in done.stdout
    assert logs.startswith(f"Sweeping {tiny} into {out}.")
    assert "Traceback" not in logs
    attempts = open_run(out).attempts()
    assert kept < set(map(repr, attempts.rows()))
    log = pl.read_parquet(out / "attempts")
    assert log.height == log["order", "attempt"].n_unique()
    assert attempts.height == log["model_tokens"].count()  # the other rows explain witnesses
    models.assert_witnesses_hold(models.tiny_model(), open_run(out).results().head(40))
    assert not any(secret.encode() in path.read_bytes() for path in out.rglob("*.*"))
    assert secret not in logs + done.stderr


def test_the_wheel_runs_the_default_job_anywhere_and_stays_on_loopback(tmp_path, family):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {"jobs/gpt2-top75.yaml", "sweeper/report/web/page.html"} <= set(wheel.namelist())
    models.load(models.GPT2)  # so that there is nothing left to download
    family.environment |= {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"}
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", "trace"]
    traced = shutil.which("strace") and not family.run(*trace, "true", cwd=tmp_path).returncode
    command = [*SWEEPER, "run", "--out", "run", "--limit", 3, "--budget", 2000, "--replicas", 1]
    done = family.run(*(trace if traced else []), *command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run" / "curve.png").read_bytes().startswith(b"\x89PNG")
    if not traced:
        pytest.skip("the run passed, but watching its connections needs strace")
    addresses = set(
        re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(.*?)"', (tmp_path / "trace").read_text())
    )
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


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


@pytest.mark.parametrize(
    "command", [["--help"], ["status", FIXTURE], ["export", FIXTURE, "--to", "x.csv"]]
)
def test_light_commands_import_neither_torch_nor_ray(tmp_path, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "jobs", *command]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers"}


@pytest.fixture
def hub(tiny, tmp_path, family):
    with mock_hub.serving(tiny) as served:
        family.environment |= {"HF_ENDPOINT": served.url, "HF_HOME": str(tmp_path / "cache")}
        family.environment |= {"HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        family.environment.pop("HF_HUB_CACHE", None)
        yield served


def test_what_was_fetched_through_failures_runs_while_the_hub_hangs(hub, tmp_path, family):
    flags = ("--model", mock_hub.NAME, "--pairs", write_pairs(tmp_path / "p.jsonl", 3))
    hub.failures = {"config.json": 1, "model.safetensors": 1}
    fetched = family.run(*SWEEPER, "fetch", *flags)
    assert (fetched.returncode, any(hub.failures.values())) == (0, False), fetched.stderr
    assert f"{mock_hub.NAME} is ready, at {mock_hub.COMMIT[:12]}" in fetched.stdout

    hub.hangs, hub.requests = True, []
    done = family.run(*SWEEPER, "run", *flags, "--budget", 200, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert "The hub does not answer" in done.stderr
    assert set(hub.requests) == {f"/{mock_hub.NAME}/resolve/main/config.json"}
    assert open_run(tmp_path / "run").manifest["model"]["revision"] == mock_hub.COMMIT
    assert mock_hub.COMMIT[:12] in family.run(*SWEEPER, "fetch", tmp_path / "run").stdout


def test_a_silent_hub_and_an_empty_cache_name_the_remedy(hub, family):
    hub.hangs = True
    code = "from sweeper.model import hub; hub.PAUSES = (); from jobs.cli import main; main()"
    done = family.run(sys.executable, "-c", code, "plan", "--model", mock_hub.NAME)
    assert done.returncode == 2
    assert "sweeper fetch" in done.stderr


def test_a_fetched_dataset_is_read_from_the_cache(tiny, tmp_path, family):
    (folder := tmp_path / "texts").mkdir()
    (folder / "train.txt").write_text("the sky is blue and the grass is green\n")
    family.environment["HF_DATASETS_CACHE"] = str(tmp_path / "cache")
    done = family.run(*SWEEPER, "fetch", "--model", tiny, "--set", f"pairs.dataset.path={folder}")
    assert done.returncode == 0, done.stderr
    assert list((tmp_path / "cache").rglob("*train.arrow"))
