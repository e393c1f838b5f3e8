"""The audit that a sweep makes of itself, and where it shows."""

import json

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper import RunError, open_run
from sweeper.experiments.stages import ClimbStage
from sweeper.report.page import write_report
from tests.support.helpers import write_pairs
from tests.support.sweeps import audit, files_of, sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def run():
    with sweeping(StandIn(steering=0.01, spread=2)) as run:
        yield run


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    pairs = write_pairs(tmp_path_factory.mktemp("pairs") / "p.jsonl", 120)
    return {"model": tiny, "pairs": pairs, "budget": 1000}


@pytest.fixture(scope="module")
def swept(run, job, tmp_path_factory):
    return run(job, tmp_path_factory.mktemp("run"))


def count_audit_tokens(folder):
    return sum(open_run(each).status()["model_tokens"] for each in (folder / "audits").iterdir())


@pytest.mark.parametrize("share", [0.05, 0.25, 2])
def test_where_it_finds_nothing_it_spends_its_share_and_no_more(job, tmp_path, share):
    with sweeping(StandIn(steering=0)) as run:
        status = run(job, tmp_path, audit=share, limit=80).status()
    assert status["audit"]["model_tokens"] == count_audit_tokens(tmp_path)
    assert 0.8 * share < count_audit_tokens(tmp_path) / status["model_tokens"] <= share


def test_a_quarter_is_the_default_and_0_is_none(run, job, swept, tmp_path):
    status, plain = swept.status(), run(job, tmp_path, audit=0)
    assert plain.status()["audit"] is None and plain.results().equals(swept.results())
    assert not (tmp_path / "audits").exists()
    assert run(tmp_path, audit=0.25).status()["audit"] == status["audit"]


def test_it_searches_only_for_shorter_prompts_and_finds_some(run, job, tmp_path):
    audited = run(job, tmp_path, audit=1)
    (folder,) = (tmp_path / "audits").iterdir()
    tried = open_run(folder).attempts().join(audited.results()["row", "k"], on="row")
    assert tried.filter(pl.col("k") >= pl.col("k_right")).is_empty()
    curve = pl.DataFrame(audited.status()["audit"]["curve"])
    assert (curve["audited"] <= curve["epsilon"]).all()
    assert curve["audited"].sum() < curve["epsilon"].sum()


def test_a_stopped_one_resumes_and_a_finished_one_is_not_repeated(
    run, job, swept, tmp_path, monkeypatch
):
    finish = ClimbStage.finish

    def stop_in_the_audit(stage, key, value):
        finish(stage, key, value)
        if stage.unit == "pairs audited" and value.k:
            run.executor.stop.set()

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Stopped"):
        patch.setattr(ClimbStage, "finish", stop_in_the_audit)
        run(job, tmp_path)
    run.executor.stop.clear()
    assert (open_run(tmp_path).status()["pending"], open_run(tmp_path).status()["audit"]) == (
        0,
        None,
    )
    assert run(tmp_path).status()["audit"] == swept.status()["audit"]
    (folder,) = (tmp_path / "audits").iterdir()
    before = files_of(folder / "attempts")
    run(tmp_path)
    assert files_of(folder / "attempts") == before


def test_a_run_that_grew_is_audited_anew_and_a_larger_audit_takes_its_place(run, job, tmp_path):
    first = run(job, tmp_path, limit=60).status()["audit"]
    grown = run(job, tmp_path).status()["audit"]
    assert grown["could_get_shorter"] > first["could_get_shorter"]
    larger = audit(open_run(tmp_path), 40, 5, {}, run.executor)
    assert open_run(tmp_path).status()["audit"] == larger


def test_the_terminal_the_figure_and_the_table_show_it(swept, cli, tmp_path):
    findings = swept.status()["audit"]
    audited = [point["audited"] for point in findings["curve"]]
    assert audited != swept.curve()["epsilon"].to_list()
    assert json.loads(cli("status", swept.location, "--json").out)["audit"] == findings
    printed = cli("status", swept.location).out
    assert "audited" in printed and f"{audited[3]:.4f}" in printed
    (axes,) = swept.plot().axes
    (line,) = (line for line in axes.lines if "audited" in line.get_label())
    assert list(line.get_ydata()) == audited
    write_report([swept], str(tmp_path))
    assert pl.read_csv(tmp_path / "epsilon.csv")["audited"].to_list() == pytest.approx(audited)
    (row,) = (
        row for row in (tmp_path / "table.tex").read_text().split("\n") if "quad audited" in row
    )
    assert f"& {findings['sampled']} &" in row and f"{audited[3]:.3f}" in row


def test_a_comparison_says_when_the_searches_may_make_the_difference(run, job, swept, tmp_path):
    def compare(other):
        write_report([swept, other], str(report := tmp_path / "report"))
        says = "within what the audits say" in (report / "index.html").read_text()
        return says, pl.read_csv(report / "paired_difference.csv").row(0, named=True)

    assert compare(run(job, tmp_path / "reseeded", seed=1))[0]
    with sweeping(StandIn(free=1)) as easy:
        _, at_0 = compare(easy(job, tmp_path / "easy"))
    assert at_0["search_may_miss"] == pytest.approx(0) and at_0["difference"] < -0.5
    assert not compare(run(job, tmp_path / "same"))[0]
