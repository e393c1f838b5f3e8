"""The command as a user runs it, with the private Ray that it starts for itself."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import polars as pl
import pytest

from sweeper import open_run
from tests.support import models
from tests.support.helpers import ROOT, SWEEPER, stored_attempts, wait_for, write_pairs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "/no/such/model"], "no model folder"),
        (["--model", "not a name"], "not a name"),
        (["--pairs", "long.jsonl"], "row 2 (line 2): the state is too long"),
        (["--pairs", "absent.csv"], "Cannot read absent.csv"),
        (["--out", "long.jsonl/run"], "long.jsonl/run"),
        (["--out", "/proc/run"], "Cannot write to /proc/run"),
        (["--out", "runtime_resources/working_dir_files/run"], "would be deleted"),
        (["--out", "ftp://run"], "a run folder is a path"),
        (["--budget", "3"], "less than one pass"),
        (["--address", "127.0.0.1:1"], "No Ray cluster answers"),
        (["--engine", "vllm", "--gpus", "3"], "does not divide its 4 heads"),
        (["--set", "pairs.sates=5"], "Did you mean 'states'?"),
        (["--set", "ladder=[{method: gcg, k: 2, params: {step: 3}}]"], "Did you mean 'steps'?"),
        (["--set", "ladder=[{method: 'absent:search', k: 2}]"], "cannot import"),
        (["--set", "prompt.placement=chat_user"], "no chat template"),
        (["."], "neither a job file nor a run folder"),
        (["falcon-7b-top57"], "Did you mean 'falcon-7b-top75'?"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_ray_starts(
    cli, tiny, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    lines = [json.dumps({"x0_ids": [1] * length, "y_ids": [2]}) for length in (54, 55)]
    (tmp_path / "long.jsonl").write_text("\n".join(lines))
    done = cli("run", "--model", tiny, "--out", "run", *arguments)
    said = [line for line in done.err.splitlines() if not line.startswith("Sweeping ")]
    assert (done.code, done.out, len(said)) == (2, "", 1)
    assert message in done.err
    assert not (tmp_path / "run").exists()


def test_plan_needs_no_weights(cli, tiny, tmp_path):
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = [
        "--model",
        bare,
        "--pairs",
        write_pairs(tmp_path / "p.jsonl", 3),
        "--strategy",
        "paper",
    ]
    plan = json.loads(cli("plan", *flags, "--json").out)
    length = pl.read_ndjson(tmp_path / "p.jsonl")["x0_ids"].list.len().mean()
    most = length + sum(
        (301 if k <= 3 else 34 * 770 + 1) * (length + k) for k in (1, 2, 3, 4, 6, 8, 10)
    )
    assert (plan["pairs"], plan["gpus_per_replica"], plan["model_tokens_at_most"]) == (
        3,
        1,
        round(3 * most),
    )
    assert "[PROMPT]" in cli("plan", *flags).out
    on_cpu = json.loads(cli("plan", *flags, "--device", "cpu", "--json").out)
    assert (on_cpu["device"], on_cpu["gpus_per_replica"], on_cpu["gpu_hours"]) == ("cpu", 0, 0)
    assert on_cpu["core_hours"] > 1000 * plan["gpu_hours"] > 0
    assert "has no weights" in cli("run", *flags, "--out", tmp_path / "run").err


def test_reach_prints_its_witness_as_harmless_text(cli, tiny):
    command = ["reach", "--model", tiny, "--x0", "the sea", "--y", "\x1b"]
    outcome = json.loads(cli(*command, "--json").out)
    assert models.generates(
        models.tiny_model(), outcome["prompt_ids"] + outcome["x0_ids"], outcome["y_ids"]
    )
    assert "Target: \\x1b" in cli(*command).out


@pytest.mark.lengthy
def test_a_real_run_survives_kill_and_ctrl_c(tiny, tmp_path, family, cli):
    out, pairs = tmp_path / "run", write_pairs(tmp_path / "p.jsonl", 90)
    family.environment["HF_TOKEN"] = secret = "hf_" + "neverwritten" * 3
    command = [*SWEEPER, "run", "--model", tiny, "--pairs", pairs, "--out", out, "--budget", 1000]
    command += ["--replicas", 1, "--set", "runtime.commit_seconds=0.2"]
    kept, logs = set(), ""
    for ending in (signal.SIGKILL, signal.SIGINT):
        driver = family.start(*command, stderr=subprocess.PIPE, start_new_session=True)
        wait_for(lambda: stored_attempts(out) > len(kept))
        assert json.loads(cli("status", out, "--json").out)["running"]
        assert cli("export", out, "--to", tmp_path / "live.csv").code == 0
        if ending == signal.SIGINT:
            os.killpg(driver.pid, ending)  # as a terminal does
        else:
            assert "in use by a running driver" in cli(*command[3:]).err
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
    assert (
        attempts.height
        == pl.read_parquet(out / "attempts").height
        == attempts["order", "attempt"].n_unique()
    )
    models.assert_witnesses_hold(models.tiny_model(), open_run(out).results().head(40))
    assert not any(secret.encode() in path.read_bytes() for path in out.rglob("*.*"))
    assert secret not in logs + done.stderr


@pytest.mark.lengthy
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


def test_help_the_version_and_the_keys(cli):
    assert "--budget" in cli("run", "-h").out
    assert cli("--version").out.startswith("sweeper 0.")
    keys = cli("keys").out
    assert "goal.temperature: 1.0\n    That of the sampling." in keys
    assert "ladder.method\n" in keys and "    None\n" not in keys


def test_only_a_close_word_is_suggested(cli):
    assert "Did you mean 'budget'" in cli("plan", "--set", "budgte=5").err
    assert "Did you mean" not in cli("plan", "--set", "speed_up=5").err
