"""Whole sweeps of tiny models."""

import shutil

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper import InputError, open_run
from tests.support import models
from tests.support.helpers import write_pairs
from tests.support.sweeps import sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def run_sweep():
    with sweeping() as run:
        yield run


def test_a_larger_budget_continues_and_a_different_job_is_refused(run_sweep, tiny, tmp_path):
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
def test_targets_are_ranked_once(run_sweep, tiny, tmp_path, targets, ranks):
    pairs = {"states": 2, "lengths": [6], "targets": targets, "per_state": 3}
    job = {"model": tiny, "pairs": pairs, "budget": 200, "replicas": 1}
    run = run_sweep(job, tmp_path)
    assert run.results()["base_rank"].to_list() == ranks * 2
    assert run.status()["model_tokens"] == run.attempts()["model_tokens"].sum() + 2 * 6
    assert run_sweep(job, tmp_path).status() == run.status()


def test_a_length_that_was_never_tried_is_not_shown_as_searched(cli, tiny, tmp_path):
    job = {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 8), "budget": 120}
    with sweeping(StandIn(free=0, steering=0)) as sweep:
        run = sweep(job, tmp_path / "run")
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
