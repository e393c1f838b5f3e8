"""Searching a sample of a run's pairs again, with a larger budget."""

import json
import shutil

import polars as pl
import pytest
import torch

from actors.executor import RayExecutor
from benchmarks.stand_in import StandIn
from sweeper import InputError, RunError, open_run
from sweeper.experiments.stages import ClimbStage
from sweeper.report.page import write_report
from tests.support import models
from tests.support.helpers import write_pairs
from tests.support.sweeps import audit, files_of, sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")

ENGINE = StandIn(steering=0.01, spread=2)


@pytest.fixture(scope="module")
def run():
    with sweeping(ENGINE) as run:
        yield run


@pytest.fixture
def audited(run):
    return lambda folder, sample=10, factor=8, **keys: audit(
        open_run(folder), sample, factor, keys, run.executor
    )


@pytest.fixture
def job(tiny, tmp_path):
    pairs = write_pairs(tmp_path / "p.jsonl", 40)
    return {"model": tiny, "pairs": pairs, "budget": 500, "replicas": 1, "audit": 0}


def test_an_audit_after_a_raise_that_found_nothing_multiplies_the_new_budget(job, tmp_path):
    with sweeping(StandIn(free=0, steering=0)) as run:
        budgets = [
            audit(run({**job, "limit": 2}, tmp_path / "run", budget=budget), 2, 2, {}, run.executor)
            for budget in (200, 800)
        ]
    assert [findings["budget"] for findings in budgets] == [
        "400 model tokens",
        "1,600 model tokens",
    ]
    assert budgets[1]["model_tokens"] > 3 * budgets[0]["model_tokens"]


def test_with_nothing_left_to_shorten_no_replica_starts(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(RayExecutor, "_start_pool", lambda _: pytest.fail("a pool was started"))
    job = {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 4), "replicas": 1}
    with sweeping(StandIn(free=1)) as run:
        findings = audit(run(job, tmp_path / "run"), 10, 8, {}, RayExecutor())
    assert (findings["sampled"], findings["curve"][0]["high"]) == (0, 0)


def test_on_a_real_model_an_audit_of_everything_is_exact_at_one_token(cli, tiny, tmp_path):
    model, state = models.tiny_model(), [40, 41, 42]
    inputs = torch.tensor([[token, *state] for token in range(300)])
    exact = {*model(inputs).logits[:, -1].argmax(1).tolist()}
    exact.add(int(model(torch.tensor([state])).logits[0, -1].argmax()))
    targets = [*sorted(exact)[:12], *sorted(set(range(300)) - exact)[:4]]
    pl.DataFrame({"x0_ids": [state] * 16, "y_ids": targets}).write_parquet(tmp_path / "p.parquet")
    flags = ["--model", tiny, "--pairs", tmp_path / "p.parquet", "--budget", 300, "--replicas", 1]
    cli("run", *flags, "--set", "ladder=[{method: random, k: 1}]", "--out", tmp_path / "run")
    findings = json.loads(cli("audit", tmp_path / "run", "--json").out)
    point = findings["curve"][1]
    assert (point["k"], point["audited"], point["low"], point["high"]) == (1, 0.25, 0.25, 0.25)
    assert point["epsilon"] > 0.25
    assert "not a proof" in cli("audit", tmp_path / "run").out


def test_an_audit_leaves_the_run_as_it_was_and_shows_in_its_report(run, audited, job, tmp_path):
    first = run(job, out := tmp_path / "run")
    status, before, findings = first.status(), files_of(out), audited(out)
    assert {path: data for path, data in files_of(out).items() if path in before} == before
    assert open_run(out).status() == status | {"audit": findings}
    assert (findings["sampled"], findings["shortened"] > 0) == (10, True)
    curve = pl.DataFrame(findings["curve"])
    assert curve["k", "epsilon"].rows() == first.curve()["k", "epsilon"].rows()
    assert curve["audited"].sum() < curve["epsilon"].sum()
    assert (curve["low"] <= curve["audited"]).all() and (curve["high"] <= curve["epsilon"]).all()

    audited(out, sample=3)  # the report takes the larger
    write_report([open_run(out)], str(report := tmp_path / "report"))
    assert "searched 10 of the" in (page := (report / "index.html").read_text())
    assert "still a search, not a proof" in page
    assert (
        pl.read_csv(report / "audit.csv").drop("run", "model", "colour").to_dicts()
        == findings["curve"]
    )

    write_report([run(out, budget=5000)], str(report))
    assert "An audit" not in (report / "index.html").read_text()
    assert not (report / "audit.png").exists()


def test_a_stopped_audit_resumes_to_the_same_result(run, audited, job, tmp_path, monkeypatch):
    run(job, out := tmp_path / "run")
    expected, finish, calls = (
        audited(shutil.copytree(out, tmp_path / "copy")),
        ClimbStage.finish,
        [],
    )

    def stopping(stage, key, value):
        calls.append(value)
        finish(stage, key, value)
        if len(calls) == 15:
            run.executor.stop.set()

    monkeypatch.setattr(ClimbStage, "finish", stopping)
    with pytest.raises(RunError, match="Stopped"):
        audited(out)
    run.executor.stop.clear()
    write_report([open_run(out)], str(tmp_path / "report"))
    assert "An audit" not in (tmp_path / "report" / "index.html").read_text()
    assert audited(out) == expected
    assert sum(attempt.model_tokens for attempt in calls) == expected["model_tokens"]


def test_what_cannot_be_audited_is_refused_by_name(run, audited, job, tmp_path):
    run(job, out := tmp_path / "run", stop_after=5)
    with pytest.raises(InputError, match="Finish it first"):
        audited(out)
    run(out)
    for keys, message in [
        ({"factor": 0.5}, "should be 1 or more"),
        ({"prompt.forbid_text": True}, "prompt.forbid_text was false"),
        ({"seed": 3}, "sets 'seed' itself"),
    ]:
        with pytest.raises(InputError, match=message):
            audited(out, **keys)
    assert not (out / "audits").exists()


def test_the_default_budget_is_multiplied_in_tries(run, job, tmp_path):
    with sweeping(StandIn(least_k=2)) as easy:
        swept = easy({**job, "budget": None, "limit": 6}, out := tmp_path / "run")
        audit(swept, 10, 2, {}, easy.executor)
    (folder,) = (out / "audits").iterdir()
    assert open_run(folder).status()["tries"] == {"budget": 400_000, "count": 9500}
    with pytest.raises(InputError, match="is an audit"):
        run(folder)
