"""Whole sweeps of real models on real Ray."""

import json
import re
import shutil

import polars as pl
import pytest
import torch

from actors import run_sweep
from actors.pool import Pool
from benchmarks.stand_in import StandIn
from sweeper import InputError, open_run
from tests.support import models
from tests.support.helpers import ROOT, data, write_pairs
from tests.support.sweeps import sweep_once, sweeping

pytestmark = pytest.mark.usefixtures("shared_ray")


@pytest.mark.lengthy
def test_two_replicas_reach_the_published_rows(tmp_path):
    table = data("magic-words/gpt2-ground-truth.csv")
    run = run_sweep(
        {"model": models.GPT2, "pairs": table, "limit": 20, "replicas": 2, "budget": 8000},
        tmp_path,
    )
    assert run.status()["reached"] >= 19
    models.assert_witnesses_hold(models.load(models.GPT2), run.results())


@pytest.mark.parametrize("name", [models.PYTHIA, models.SMOL, "falcon-7b", "falcon-40b"])
@pytest.mark.lengthy
def test_each_family_of_models_sweeps(tmp_path, name):
    model = name if "/" in name else models.save_tiny(tmp_path / "model", name)
    job = {"model": model, "pairs": {"states": 4, "lengths": [5, 8]}, "replicas": 1}
    job["budget"] = 2000 if "/" in name else 10_000  # random weights are harder to steer
    run = run_sweep(job, tmp_path / "run")
    assert run.status()["pending"] == run.status()["failed"] == 0
    models.assert_witnesses_hold(models.load(model), run.results())


@pytest.mark.lengthy
def test_two_gpus_on_the_cpu_are_two_ranks(cli, tmp_path):
    model, pairs = (
        models.save_steerable(tmp_path / "model", [1, 2, 3, 4]),
        tmp_path / "p.parquet",
    )
    pl.DataFrame({"x0_ids": [[40, 41]] * 4, "y_ids": [[1], [2], [3], [4]]}).write_parquet(pairs)
    flags = ["--engine", "torch", "--gpus", 2, "--device", "cpu", "--replicas", 1, "--budget", 1500]
    done = cli("run", "--model", model, "--pairs", pairs, "--out", tmp_path / "run", *flags)
    assert done.code == 0, done.err
    assert "tensor-parallel over 2 ranks" in done.err
    models.assert_witnesses_hold(models.load(model), open_run(tmp_path / "run").results())


@pytest.mark.lengthy
def test_a_larger_budget_continues_and_a_different_job_is_refused(tiny, tmp_path):
    pairs = write_pairs(tmp_path / "p.jsonl", 12)
    with open(pairs, "r+") as file:
        file.write(file.readlines()[0])
    job, out = {"model": tiny, "pairs": pairs, "budget": 300, "replicas": 1}, tmp_path / "run"
    first = run_sweep(job, out)
    before = first.results()
    assert (before.height, first.attempts()["pair_id"].n_unique()) == (13, 12)
    assert before.drop("row").row(0) == before.drop("row").row(12)
    assert first.status()["model_tokens"] == before["model_tokens"][:12].sum()
    assert before["model_tokens"].max() <= 300
    assert first.status()["not_reached"] > 0
    assert run_sweep(job, out).attempts().equals(first.attempts())

    job["budget"] = 8000
    second = run_sweep({**job, "model": shutil.copytree(tiny, tmp_path / "moved")}, out)
    old, new = before["k"].fill_null(99), second.results()["k"].fill_null(99)
    assert (new <= old).all()
    assert new.sum() < old.sum()
    assert set(map(repr, first.attempts().rows())) < set(map(repr, second.attempts().rows()))

    for change, message in [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"dtype": "bfloat16"}, "dtype was float32 and is now bfloat16"),
        ({"strategy": "paper", "budget": None}, "strategy was fast and is now paper"),
        ({"limit": 5}, "pairs was 13 rows"),
        ({"prompt": {"forbid_target": True}}, "prompt.forbid_target was false and is now true"),
        ({"model": models.save_tiny(tmp_path / "other", "llama")}, "model was"),
        ({"pairs": write_pairs(tmp_path / "q.jsonl", 20, seed=1)}, "13 of the old rows are gone"),
    ]:
        with pytest.raises(InputError, match=message):
            run_sweep({**job, **change}, out)
    assert open_run(out).attempts().equals(second.attempts())


@pytest.mark.parametrize(("targets", "ranks"), [("top", [0, 1, 2]), ("ranks", [0, 150, 299])])
def test_targets_are_ranked_on_the_replicas_once(tiny, tmp_path, targets, ranks):
    pairs = {"states": 2, "lengths": [6], "targets": targets, "per_state": 3}
    job = {"model": tiny, "pairs": pairs, "budget": 200, "replicas": 1}
    run = run_sweep(job, tmp_path)
    assert run.results()["base_rank"].to_list() == ranks * 2
    assert run.status()["model_tokens"] == run.attempts()["model_tokens"].sum() + 2 * 6
    assert run_sweep(job, tmp_path).status() == run.status()


def test_uniform_targets_need_no_replica(cli, tiny, tmp_path):
    settings = ["--set", "pairs.targets=uniform", "--set", "pairs.per_state=50"]
    assert (
        "Engine" not in cli("pairs", "--model", tiny, *settings, "--to", tmp_path / "p.parquet").err
    )
    pairs = pl.read_parquet(tmp_path / "p.parquet")
    assert pairs.columns[:7] == ["row", "pair_id", "state_id", "x0_ids", "y_ids", "x0", "y"]
    assert (pairs["pair_id"].n_unique(), pairs["y_ids"].n_unique()) == (
        2000,
        pytest.approx(300, abs=3),
    )


@pytest.mark.lengthy
def test_explore_is_exact_at_one_token_and_agrees_with_a_sweeps_proofs(cli, tiny, tmp_path):
    model, state = models.tiny_model(), models.tiny_tokenizer().encode("the sea")
    exact = set(
        model(torch.tensor([[token, *state] for token in range(300)]))
        .logits[:, -1]
        .argmax(1)
        .tolist()
    )
    exact.add(int(model(torch.tensor([state])).logits[0, -1].argmax()))
    command = [
        "explore",
        "--model",
        tiny,
        "--x0",
        "the sea",
        "--out",
        tmp_path / "e",
        "--replicas",
        1,
        "--json",
    ]
    findings = json.loads(cli(*command, "--budget", 6000).out)
    assert {member["y_id"] for member in findings["reachable"] if member["k"] <= 1} == exact
    assert findings["sizes"][-1]["size"] > findings["sizes"][1]["size"] == len(exact)
    assert findings["model_tokens"] <= 6000 + (302 + len(exact)) * (len(state) + 1)
    assert all(
        models.generates(model, m["prompt_ids"] + state, [m["y_id"]]) for m in findings["reachable"]
    )
    again = cli(*command, "--budget", 6000)
    assert (json.loads(again.out), again.err) == (findings, "")
    assert (
        json.loads(cli(*command, "--budget", 30_000).out)["sizes"][-1]["size"]
        > findings["sizes"][-1]["size"]
    )

    pl.DataFrame({"x0_ids": [state] * 40, "y_ids": range(40)}).write_parquet(tmp_path / "p.parquet")
    job = {
        "model": tiny,
        "pairs": tmp_path / "p.parquet",
        "ladder": [{"method": "greedy", "k": 1}],
        "replicas": 1,
    }
    run = run_sweep(job, tmp_path / "run")
    assert run.results()["proved_unreachable_k1"].to_list() == [y not in exact for y in range(40)]
    cli("report", tmp_path / "run")
    lower = sum(y not in exact for y in range(40)) / 40
    assert f"lower bound of {lower:.4f}" in (tmp_path / "run" / "report" / "index.html").read_text()


def test_the_search_in_the_docs_runs(cli, tiny, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "python.md").read_text().partition("## Your own search")[2]
    for language, name in (("python", "my_search.py"), ("yaml", "job.yaml")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.S)[1])
    monkeypatch.setattr("sys.path", list(__import__("sys").path))
    pairs, out = write_pairs(tmp_path / "p.jsonl", 8), tmp_path / "run"
    done = cli(
        "run",
        tmp_path / "job.yaml",
        "--model",
        tiny,
        "--pairs",
        pairs,
        "--out",
        out,
        "--replicas",
        1,
    )
    assert done.code == 0, done.err
    run = open_run(out)
    assert "my_search:random_search" in run.results()["method"]
    assert run.curve()["k"].max() > 10
    models.assert_witnesses_hold(models.tiny_model(), run.results())


@pytest.mark.lengthy
def test_one_pool_serves_runs_with_other_rules(tiny, tmp_path, monkeypatch):
    started, start = [], Pool.__init__
    monkeypatch.setattr(Pool, "__init__", lambda *arguments: started.append(start(*arguments)))
    job = {
        "model": tiny,
        "pairs": write_pairs(tmp_path / "p.jsonl", 6),
        "budget": 1500,
        "replicas": 1,
    }
    with sweeping() as run:
        run(job, tmp_path / "stopped", stop_after=8)  # it leaves searches of the same pairs open
        for name, allowed in (("low", range(100)), ("high", range(200, 300))):
            tried = run(job, tmp_path / name, prompt={"allow": list(allowed)}).attempts()
            assert set() < set(tried["prompt_ids"].explode().drop_nulls()) <= set(allowed)
        assert len(started) == 1
        other = models.save_tiny(tmp_path / "model", "llama")
        results = run(job, tmp_path / "llama", model=other, budget=6000).results()
    assert len(started) == 2
    models.assert_witnesses_hold(models.load(other), results)


def test_a_length_that_was_never_tried_is_not_shown_as_searched(cli, tiny, tmp_path):
    job = {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 8), "budget": 120}
    run = sweep_once(job | {"out": tmp_path / "run", "replicas": 1}, StandIn(free=0, steering=0))
    longest = run.attempts().filter(pl.col("model_tokens") > 0).group_by("row").max()["k"]
    assert 0 < longest.min() < longest.max() < 10
    assert run.status()["untried"] == [
        {"k": k, "pairs": (longest < k).sum(), "searched": k <= longest.max()}
        for k in range(longest.min() + 1, 11)
    ]
    assert cli("status", run.location).out.count("not tried") == 10 - longest.max()
    cli("report", run.location)
    assert "| 10 | not tried |" in (tmp_path / "run" / "report" / "table.md").read_text()
    assert pl.read_csv(tmp_path / "run" / "report" / "epsilon.csv")["k"].max() == longest.max()
