"""The command line's refusals, plans and help."""

import json
import re
import shutil
import tomllib

import polars as pl
import pytest

from sweeper import Job
from tests.support import models
from tests.support.helpers import ROOT, write_pairs


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    """Hides the shared Ray, and lets no other start."""
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))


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
    ray_cli, tiny, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    lines = [json.dumps({"x0_ids": [1] * length, "y_ids": [2]}) for length in (54, 55)]
    (tmp_path / "long.jsonl").write_text("\n".join(lines))
    done = ray_cli("run", "--model", tiny, "--out", "run", *arguments)
    said = [line for line in done.err.splitlines() if not line.startswith("Sweeping ")]
    assert (done.code, done.out, len(said)) == (2, "", 1)
    assert message in done.err
    assert not (tmp_path / "run").exists()


def test_plan_needs_no_weights(ray_cli, tiny, tmp_path):
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = [
        "--model",
        bare,
        "--pairs",
        write_pairs(tmp_path / "p.jsonl", 3),
        "--strategy",
        "paper",
    ]
    plan = json.loads(ray_cli("plan", *flags, "--json").out)
    length = pl.read_ndjson(tmp_path / "p.jsonl")["x0_ids"].list.len().mean()
    most = length + sum(
        (301 if k <= 3 else 34 * 770 + 1) * (length + k) for k in (1, 2, 3, 4, 6, 8, 10)
    )
    assert (plan["pairs"], plan["gpus_per_replica"], plan["model_tokens_at_most"]) == (
        3,
        1,
        round(3 * most * 1.25),  # with its audit
    )
    assert "[PROMPT]" in ray_cli("plan", *flags).out
    on_cpu = json.loads(ray_cli("plan", *flags, "--device", "cpu", "--json").out)
    assert (on_cpu["device"], on_cpu["gpus_per_replica"], on_cpu["gpu_hours"]) == ("cpu", 0, 0)
    assert on_cpu["core_hours"] > 1000 * plan["gpu_hours"] > 0
    assert "has no weights" in ray_cli("run", *flags, "--out", tmp_path / "run").err


def test_reach_prints_its_witness_as_harmless_text(cli, tiny):
    command = ["reach", "--model", tiny, "--x0", "the sea", "--y", "\x1b"]
    outcome = json.loads(cli(*command, "--json").out)
    assert models.generates(
        models.tiny_model(), outcome["prompt_ids"] + outcome["x0_ids"], outcome["y_ids"]
    )
    assert "Target: \\x1b" in cli(*command).out


def test_help_and_the_version(cli):
    assert "--budget" in cli("run", "-h").out
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cli("--version").out == f"sweeper {project['version']}\n"


def test_every_key_is_listed_with_its_default_and_its_meaning(cli):
    lines = cli("keys").out.splitlines()
    meanings = dict(zip(lines[::2], lines[1::2], strict=True))
    assert meanings["goal.temperature: 1.0"] == "    That of the sampling."
    assert "ladder.method" in meanings
    assert {key.partition(":")[0].partition(".")[0] for key in meanings} == set(Job.model_fields)
    for key, meaning in meanings.items():
        assert re.fullmatch(r"    \S+( \S+)+\.", meaning), key


def test_only_a_close_word_is_suggested(cli):
    assert "Did you mean 'budget'" in cli("plan", "--set", "budgte=5").err
    refused = cli("plan", "--set", "speed_up=5")
    assert (refused.code, "Unknown job key 'speed_up'" in refused.err) == (2, True)
    assert "Did you mean" not in refused.err


def test_uniform_targets_need_no_replica(ray_cli, tiny, tmp_path):
    settings = ["--set", "pairs.targets=uniform", "--set", "pairs.per_state=50"]
    assert ray_cli("pairs", "--model", tiny, *settings, "--to", tmp_path / "p.parquet").code == 0
    pairs = pl.read_parquet(tmp_path / "p.parquet")
    assert pairs.columns[:7] == ["row", "pair_id", "state_id", "x0_ids", "y_ids", "x0", "y"]
    assert (pairs["pair_id"].n_unique(), pairs["y_ids"].n_unique()) == (
        2000,
        pytest.approx(300, abs=3),
    )
