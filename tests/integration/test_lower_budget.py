"""A stored run's budget cannot be lowered. A folder in which it once was still opens and resumes."""

import json
from contextlib import nullcontext

import pytest

from benchmarks.stand_in import StandIn
from sweeper import InputError, open_run
from sweeper.execution.local import LocalExecutor
from sweeper.experiments.base import run_experiment
from sweeper.experiments.sweep import SweepExperiment
from sweeper.planning.request import make_request
from tests.support.helpers import write_pairs
from tests.support.sweeps import files_of


def sweep(source, out, **overrides):
    executor = LocalExecutor(lambda: nullcontext(StandIn(steering=0.006, spread=2)))
    request = make_request(source, {"out": out, **overrides})
    return open_run(run_experiment(SweepExperiment(request), executor))


@pytest.fixture
def job(tiny, tmp_path):
    return {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 12), "budget": 600}


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_lower_budget_is_refused_and_the_offered_repeat_works(job, tmp_path, is_finished):
    first = sweep(job, out := tmp_path / "run")
    sweep(job, out, budget=3000)
    if not is_finished:
        max((out / "attempts").iterdir()).unlink()
    before = files_of(out)
    advice = f"budget of 3,000.*--budget 3000 to go on.*sweeper run {out} --budget 600 --out OTHER"
    for source in (job, out):
        with pytest.raises(InputError, match=advice):
            sweep(source, out, budget=600)
    assert files_of(out) == before
    for _ in range(2):
        assert sweep(out, tmp_path / "other", budget=600).results().equals(first.results())


def test_a_job_with_no_budget_is_told_the_runs_own(job, tmp_path):
    sweep(job, tmp_path / "run", budget=250_000, limit=1)
    with pytest.raises(InputError, match=r"gives none\. Add --budget 250000 to go on with it\.$"):
        sweep(job | {"budget": None}, tmp_path / "run", limit=1)


def test_leaving_the_budget_out_raises_nothing(job, tmp_path):
    sweep(job, out := tmp_path / "run", limit=1)
    before = files_of(out)
    with pytest.raises(
        InputError, match="--budget 600 to go on with it, or --budget 200000 to raise"
    ):
        sweep(job | {"budget": None}, out, limit=1)
    assert files_of(out) == before
    assert sweep(job, out, limit=1, budget=200_000).manifest["budgets"] == [600, 200_000]


def test_a_raise_that_an_earlier_release_took_back_does_not_count(job, tmp_path):
    first = sweep(job, out := tmp_path / "run")
    raised = sweep(job, out, budget=3000)
    (out / "manifest.json").write_text(json.dumps(first.manifest))  # which is all that it did
    back = open_run(out)
    assert back.results().equals(first.results())
    assert back.attempts().equals(first.attempts())
    spent = raised.status()["model_tokens"] - first.status()["model_tokens"]
    assert back.status() == first.status() | {"withdrawn_tokens": spent}
    assert spent > 0
    sweep(job, tmp_path / "calm")
    calm = sweep(job, tmp_path / "calm", budget=1500)
    assert sweep(out, out, budget=1500).results().equals(calm.results())
