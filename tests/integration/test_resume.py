"""Runs that resume and grow. The stand-in is exact, so each must equal an undisturbed run."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper import InputError
from sweeper.data.corpus import _drawn
from sweeper.results.curves import curve
from sweeper.search.fast_ladder import FastLadder
from tests.support import models
from tests.support.helpers import thorough, write_pairs
from tests.support.sweeps import attempts_of, files_of, sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def run():
    with sweeping(StandIn(steering=0.006, spread=2)) as run:
        yield run


@pytest.fixture
def job(tiny, tmp_path):
    pairs = write_pairs(tmp_path / "p.jsonl", 40)
    runtime = {"batch_tokens": 128}  # few pairs are open at once, so they finish much in order
    return {"model": tiny, "pairs": pairs, "budget": 600, "replicas": 1, "runtime": runtime}


def assert_shows(during, finished):
    """While a run is being extended, its curve is the finished one, and its export agrees."""
    status, rows = during.status(), during.results()
    assert (status["pending"] > 0, status["ended"]) == (True, "stopped")
    assert status["pending"] == rows.filter(status="pending").height
    assert status["curve"] == finished.status()["curve"] == during.curve().to_dicts()
    assert curve(rows.filter("in_curve"), range(11)).equals(finished.curve())
    assert status["extension"]["curve_pairs"] < status["pairs"]


def test_a_larger_limit(run, job, tmp_path):
    first = run(job, tmp_path / "run", limit=10)
    assert_shows(run(job, tmp_path / "run", stop_after=30, limit=25), first)
    assert run(tmp_path / "run").results().equals(run(job, tmp_path / "25", limit=25).results())
    grown = run(tmp_path / "run", limit=None)
    assert grown.results().equals(run(job, tmp_path / "all").results())
    assert attempts_of(first) < attempts_of(grown)
    assert pl.read_parquet(tmp_path / "run" / "pairs.parquet").height == 40


def test_more_rows_at_the_end_of_a_pairs_file(run, job, tmp_path):
    first, file = run(job, tmp_path / "run"), Path(job["pairs"])
    more = Path(write_pairs(tmp_path / "more.jsonl", 60, seed=1)).read_text()
    file.write_text(file.read_text() + more + file.read_text().splitlines()[3])
    during, calm = run(job, tmp_path / "run", stop_after=250), run(job, tmp_path / "calm")
    assert_shows(during, first)
    # Old and new rows may be unlike, so the curve so far takes them as a new run's order does.
    so_far = during.status()["extension"]
    order = pl.read_parquet(tmp_path / "calm" / "pairs.parquet")["order"]
    leading = calm.results().filter(order.rank("min") <= so_far["curve_pairs"])
    assert 0 < leading.filter(pl.col("row") >= 40).height < leading.height
    assert so_far["curve"] == curve(leading, range(11)).to_dicts()
    grown = run(job, tmp_path / "run")
    assert grown.results().equals(calm.results())
    assert attempts_of(first) < attempts_of(grown) == attempts_of(calm)


@pytest.mark.parametrize("targets", [{}, *thorough({"targets": "uniform", "per_state": 3})])
def test_more_states(run, job, tmp_path, targets):
    def with_states(count):
        return job | {"pairs": {"states": count, "lengths": [4, 6], **targets}}

    first = run(with_states(10), tmp_path / "run")
    assert_shows(run(with_states(30), tmp_path / "run", stop_after=20), first)
    grown = run(tmp_path / "run", **{"pairs.states": 40})
    assert grown.results().head(first.results().height).equals(first.results())
    sampled = grown.pairs().select("source", length=pl.col("x0_ids").list.len()).unique()
    assert dict(sampled["length"].value_counts().rows()) == {4: 20, 6: 20}
    assert run(with_states(40), tmp_path / "run").results().equals(grown.results())
    grown.pairs().select("x0_ids", "y_ids").write_parquet(tmp_path / "same.parquet")
    calm = run(job, tmp_path / "calm", pairs=tmp_path / "same.parquet")
    assert grown.results().drop("source").equals(calm.results().drop("source"))


def test_added_states_are_a_uniform_sample_of_the_rest():
    draws = [[_drawn(10, [3, 5, 6][:n], [seed, 8]) for n in (1, 2, 3)] for seed in range(3000)]
    samples = np.array([np.concatenate(steps) for steps in draws])
    assert all(len(set(sample)) == 6 for sample in samples.tolist())
    assert np.bincount(samples[:, 3:].ravel()) / 3000 == pytest.approx([0.3] * 10, abs=0.03)


def test_ranked_targets_grow_and_are_not_ranked_again(tiny, tmp_path):
    pairs = {"states": 2, "lengths": [6], "targets": "top", "per_state": 3}
    job = {"model": tiny, "pairs": pairs, "budget": 100, "replicas": 1}
    with sweeping() as run:
        first = run(job, tmp_path / "run", limit=2)
        whole = run(job, tmp_path / "run")
        assert whole.pairs().equals(run(job, tmp_path / "calm").pairs())
        grown = run(job, tmp_path / "run", **{"pairs.states": 4})
    assert attempts_of(first) < attempts_of(whole) < attempts_of(grown)
    assert grown.results()["base_rank"].to_list() == [0, 1, 2] * 4
    assert grown.status()["model_tokens"] == grown.attempts()["model_tokens"].sum() + 4 * 6


def test_a_larger_budget_whenever_it_comes(run, job, tmp_path, cli):
    first = run(job, tmp_path / "calm")
    during = run(job, tmp_path / "calm", stop_after=60, budget=6000)
    assert_shows(during, first)
    assert "earlier one, of 40 pairs at a budget of 600." in cli("status", tmp_path / "calm").out
    assert "at a budget of 600," in cli("export", tmp_path / "calm", "--to", tmp_path / "a.csv").err
    assert cli("report", tmp_path / "calm").code == 0
    assert "a budget of 600 model" in (tmp_path / "calm" / "report" / "table.md").read_text()
    by_budget = pl.read_csv(tmp_path / "calm" / "report" / "epsilon_by_budget.csv")
    assert by_budget["model_tokens"].max() <= 600
    calm = run(tmp_path / "calm")
    assert calm.curve()["epsilon"].sum() < first.curve()["epsilon"].sum()
    assert not calm.results().equals(run(job, tmp_path / "fresh", budget=6000).results())

    # Pairs that were unfinished, or came later, go through both budgets as well.
    run(job, tmp_path / "run", stop_after=25, limit=20)
    run(job, tmp_path / "run", stop_after=40, limit=20, budget=6000)
    late = run(job, tmp_path / "run", budget=6000)
    assert late.results().equals(calm.results())
    assert attempts_of(late) == attempts_of(calm)


def test_no_change_of_budget_costs_a_finished_curve(run, job, tmp_path):
    first = run(job, tmp_path / "run", limit=20)
    run(job, tmp_path / "run", stop_after=10)
    raised = run(job, tmp_path / "run", stop_after=10, budget=6000)
    assert raised.manifest["budgets"] == [600, 6000]
    assert_shows(raised, first)
    with pytest.raises(InputError, match="has a budget of 6,000, so it cannot go below"):
        run(job, tmp_path / "run", budget=300)
    assert run(tmp_path / "run").manifest["extends"] is None
    before = files_of(tmp_path / "run")
    with pytest.raises(InputError, match=r"of 6,000, so it cannot go below.*--budget 600 --out"):
        run(job, tmp_path / "run")
    assert files_of(tmp_path / "run") == before


def test_a_moved_pairs_file_or_model_is_asked_for_once(run, job, tmp_path):
    model = shutil.copytree(job["model"], tmp_path / "model")
    run(job, tmp_path / "run", limit=5, model=model)
    model.rename(tmp_path / "elsewhere")
    Path(job["pairs"]).rename(tmp_path / "moved.jsonl")
    with pytest.raises(InputError, match=r"is not in .*Add --model"):
        run(tmp_path / "run")
    run(tmp_path / "run", model=tmp_path / "elsewhere", pairs=tmp_path / "moved.jsonl")
    assert run(tmp_path / "run", limit=8).status()["pairs"] == 8


def test_what_is_no_growth_is_refused_and_changes_nothing(run, job, tmp_path):
    run(job, tmp_path / "run", limit=20)
    before, lines = files_of(tmp_path / "run"), Path(job["pairs"]).read_text().splitlines()
    extra = json.dumps({"x0_ids": [1, 2], "y_ids": [3]})
    for rows, limit, message in [
        (lines, 10, "pairs was 20 rows and is now 10, and 10 of the old rows are gone"),
        ([extra, *lines], None, "not lose or change them"),
        ([*lines, *[extra] * 9], 20, "the limit draws another sample"),
    ]:
        Path(job["pairs"]).write_text("\n".join(rows))
        with pytest.raises(InputError, match=message):
            run(job, tmp_path / "run", limit=limit)
    assert files_of(tmp_path / "run") == before


def test_the_folder_alone_resumes_and_repeats(run, job, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    shutil.copytree(job["model"], "model")
    Path("text.txt").write_text(models.corpus())
    job |= {"model": "model", "pairs": {"corpus": "text.txt", "states": 20, "lengths": [4, 6]}}
    run(job, tmp_path / "calm")
    calm = run(job, tmp_path / "calm", budget=6000)
    run(job, "run")
    run(job, "run", stop_after=20, budget=6000)
    Path("text.txt").unlink()
    monkeypatch.chdir(tmp_path)
    Path("home/run").rename("moved")
    assert run("moved").results().equals(calm.results())

    before = files_of(tmp_path / "moved")
    run("moved", "again", stop_after=30)
    again = run("moved", "again")
    assert again.results().equals(calm.results())
    assert again.attempts().equals(calm.attempts())
    assert again.manifest["run_id"] != calm.manifest["run_id"]
    with pytest.raises(InputError, match="would not repeat moved: seed was 0 and is now 1"):
        run("moved", "other", seed=1)
    run("moved", "lower", budget=300)
    with pytest.raises(InputError, match="budget was 300 and is now 600, then 6,000"):
        run("moved", "lower")
    assert files_of(tmp_path / "moved") == before
    assert not Path("other").exists()


@pytest.mark.parametrize("raised", [False, True])
def test_a_pair_that_a_newer_ladder_calls_done_is_done(run, job, tmp_path, monkeypatch, raised):
    before = run(job, tmp_path / "run", stop_after=60)
    monkeypatch.setattr(FastLadder, "options", lambda *_: iter(()))
    done = run(job, tmp_path / "run", budget=6000 if raised else 600)
    assert (before.status()["pending"] > 0, done.status()["pending"]) == (True, 0)
    assert done.attempts().filter(pl.col("k") > 0).equals(before.attempts().filter(pl.col("k") > 0))
    assert done.attempts()["method"].null_count() == 0


def test_a_run_keeps_what_its_default_budget_meant(run, tiny, tmp_path, warnings):
    (tmp_path / "p.jsonl").write_text(json.dumps({"x0_ids": [7] * 40, "y_ids": [9]}))
    job = {"model": tiny, "pairs": tmp_path / "p.jsonl", "replicas": 1}
    first = run(job, out := tmp_path / "run")
    assert first.status()["tries"] == {"budget": 200_000, "count": 4750}
    assert run(job, tmp_path / "capped", budget=200_000).status()["tries"] is None
    assert attempts_of(run(out, tmp_path / "again")) == attempts_of(first)
    assert run(out, budget=201_000).status()["model_tokens"] == first.status()["model_tokens"]
    assert "up to 237,500 model tokens" in warnings()[-1]


def test_a_run_keeps_the_default_budget_that_it_began_with(run, tiny, tmp_path, monkeypatch):
    job = {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 3), "replicas": 1}
    with monkeypatch.context() as patch:
        patch.setattr("sweeper.planning.ladder.DEFAULT_BUDGET", 40_000)
        patch.setattr("sweeper.planning.ladder.DEFAULT_TRIES", 950)
        run(job, out := tmp_path / "run", stop_after=2)
    for source in (out, job):
        status = run(source, out).status()
        assert (status["pending"], status["budget"], status["tries"]["count"]) == (0, 40_000, 950)
