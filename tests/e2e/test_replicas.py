"""Replicas that load real engines, on a private Ray."""

import json

import polars as pl
import pytest
import ray

from actors.executor import RayExecutor
from actors.pool import Pool
from sweeper import open_run
from sweeper.report.aggregates import ReportedRun
from sweeper.results.paired import compare_runs
from tests.support import models
from tests.support.helpers import write_pairs
from tests.support.studies import save_models, written
from tests.support.sweeps import files_of, sweeping


def test_two_gpus_on_the_cpu_are_two_ranks(ray_cli, tmp_path):
    model, pairs = (
        models.save_steerable(tmp_path / "model", [1, 2, 3, 4]),
        tmp_path / "p.parquet",
    )
    pl.DataFrame({"x0_ids": [[40, 41]] * 4, "y_ids": [[1], [2], [3], [4]]}).write_parquet(pairs)
    flags = ["--engine", "torch", "--gpus", 2, "--device", "cpu", "--replicas", 1, "--budget", 1500]
    done = ray_cli("run", "--model", model, "--pairs", pairs, "--out", tmp_path / "run", *flags)
    assert done.code == 0, done.err
    assert "tensor-parallel over 2 ranks" in done.err
    models.assert_witnesses_hold(models.load(model), open_run(tmp_path / "run").results())


def test_one_pool_serves_runs_with_other_rules(tiny, tmp_path, monkeypatch):
    started, start = [], Pool.__init__
    monkeypatch.setattr(Pool, "__init__", lambda *arguments: started.append(start(*arguments)))
    job = {
        "model": tiny,
        "pairs": write_pairs(tmp_path / "p.jsonl", 6),
        "budget": 1500,
        "replicas": 1,
    }
    with sweeping(None, RayExecutor) as run:
        run(job, tmp_path / "stopped", stop_after=8)  # it leaves searches of the same pairs open
        for name, allowed in (("low", range(100)), ("high", range(200, 300))):
            tried = run(job, tmp_path / name, prompt={"allow": list(allowed)}).attempts()
            assert set() < set(tried["prompt_ids"].explode().drop_nulls()) <= set(allowed)
        assert len(started) == 1
        other = models.save_tiny(tmp_path / "model", "llama")
        results = run(job, tmp_path / "llama", model=other, budget=6000).results()
    assert len(started) == 2
    models.assert_witnesses_hold(models.load(other), results)


def test_a_study_groups_its_work_by_model_outlives_a_failure_and_grows(
    tmp_path, ray_cli, cli, monkeypatch
):
    home = save_models(tmp_path)
    starts, init = [], ray.init
    monkeypatch.setattr(ray, "init", lambda **keys: starts.append(init(**keys)))
    out, vary = home / "out", {"seed": [0, 1], "model": ["small", "./gone", "large"]}
    done = ray_cli("study", written(home, vary), "--out", out)
    # Each model is loaded once for its runs, and once for all the witnesses that are tried on it.
    assert (done.code, done.err.count("Engine:"), len(starts)) == (1, 4, 1)
    assert "2 of 6 runs failed" in done.err
    table = pl.read_csv(out / "report/study.csv")
    assert table["model", "seed"].rows() == [(m, s) for s in (0, 1) for m in ("small", "large")]
    for row in table.to_dicts():
        rows = open_run(out / row["run"]).results()
        assert row["reach_2"] == pytest.approx((rows["k"] <= 2).sum() / 6)
        assert row["mean_k"] == pytest.approx(rows["k"].fill_null(4).mean())
        bits = {"small": 8.2288, "large": 8.6439}[row["model"]]
        assert row["mean_bits"] == pytest.approx(bits * row["mean_k"], rel=1e-4)
        assert row["model_tokens"] == rows["model_tokens"].sum()
    spread = pl.read_csv(out / "report/study_over_seeds.csv").filter(model="small")
    assert spread["mean_k_sd"][0] == pytest.approx(table.filter(model="small")["mean_k"].std())
    assert {"study_by_model.pdf", "epsilon_by_bits.png"} <= {p.name for p in out.glob("report/*")}
    states = json.loads(cli("status", out, "--json").out)["runs"]
    assert [bool(run["error"]) for run in states] == [False, True, False] * 2
    assert "not started" not in cli("status", out).out
    for command in (("run", out), ("run", "--out", out), ("export", out, "--to", home / "x.csv")):
        assert "holds a study" in cli(*command).err

    small, large = (ReportedRun(m, open_run(out / f"seed=0,model={m}")) for m in ("small", "large"))
    assert small.run.results()["y_ids"].to_list() != large.run.results()["y_ids"].to_list()
    assert (compare_runs([(small, large)]).pairs, compare_runs([(small, large)]).unpaired) == (
        6,
        (0, 0),
    )

    before = files_of(out / "seed=0,model=small/attempts")
    vary = {"model": ["small"], "seed": [0], "pairs": {"unit": ["word", "token"]}}
    assert cli("study", written(home, vary), "--out", out, "--k", 1).code == 0
    assert files_of(out / "seed=0,model=small/attempts") == before
    table = pl.read_csv(out / "report/study.csv")
    assert table["run"].to_list() == ["seed=0,model=small", "model=small,seed=0,pairs.unit=token"]
    assert "reach_2" not in table.columns
    assert not (out / "report/study_over_seeds.csv").read_text().count("large")
    # The same spans, cut by tokens: other texts, which must not be set against each other.
    by_tokens = ReportedRun("by tokens", open_run(out / table["run"][1]))
    difference = compare_runs([(by_tokens, large)])
    assert difference.pairs == 0
    assert difference.unpaired == (by_tokens.rows["pair_id"].n_unique(), 6)
