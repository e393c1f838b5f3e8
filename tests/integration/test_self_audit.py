"""The audit that a sweep makes of itself, and where it shows."""

import json
import re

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


@pytest.mark.parametrize("share", [0.1, 0.25, 2])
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


def test_every_length_gets_more_than_the_run_gave_it(job, tmp_path):
    with sweeping(StandIn(free=0, steering=0.9, least_k=4, spread=0.2, scale=1)) as run:
        swept = run(job, tmp_path, limit=12, budget=20_000, audit=3)
    (folder,) = (tmp_path / "audits").iterdir()
    assert swept.status()["audit"]["sampled"] > 9
    for k in (1, 2, 3):
        first, again = (
            each.attempts().filter(k=k)["model_tokens"].sum() for each in (swept, open_run(folder))
        )
        assert again > 1.5 * first


def test_a_small_run_audits_a_miss_or_says_that_it_cannot_pay(job, tmp_path, caplog):
    caplog.set_level("INFO", "sweeper")
    with sweeping(StandIn(steering=0.02)) as run:
        swept = run(job, tmp_path / "small", limit=30)
        (folder,) = (tmp_path / "small/audits").iterdir()
        lengths = swept.results().join(open_run(folder).pairs(), on="row", how="semi")["k"]
        assert 0 < lengths.null_count() < len(lengths)
        assert run(job, tmp_path / "tiny", limit=30, audit=0.01).status()["audit"] is None
    assert "too small to pay" in caplog.text


def test_the_terminal_keeps_the_lengths_at_which_only_the_audit_falls(job, cli, tmp_path):
    with sweeping(StandIn(steering=0)) as run:
        swept = run(job, tmp_path, limit=10, audit=0)
    with sweeping(StandIn(steering=1, least_k=4)) as run:
        audit(swept, 10, 2, {}, run.executor)
    (row,) = re.findall(r"^\W*4 .*", cli("status", tmp_path).out, re.MULTILINE)
    assert "0.0000" in row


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


def test_a_run_that_grew_is_audited_anew_and_one_that_is_asked_for_takes_its_place(
    run, job, tmp_path
):
    first = run(job, tmp_path, limit=60).status()["audit"]
    grown = run(job, tmp_path).status()["audit"]
    assert grown["could_get_shorter"] > first["could_get_shorter"]
    asked = audit(open_run(tmp_path), 2, 2, {}, run.executor)
    assert open_run(tmp_path).status()["audit"] == asked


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
