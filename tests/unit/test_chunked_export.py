"""Exports and reports are made a chunk of rows at a time, and must not show where chunks end."""

import json
from pathlib import Path

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper.report import aggregates
from sweeper.report.charts import CHARTS
from sweeper.report.names import name_subjects
from sweeper.report.pair_table import make_table_data
from sweeper.results.export import write_table
from tests.support.helpers import write_pairs
from tests.support.sweeps import sweeping


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """It has a pair twice, has grown, had two budgets, and logged them in several parts."""
    folder = tmp_path_factory.mktemp("streaming")
    file = Path(write_pairs(folder / "p.jsonl", 22))
    file.write_text(file.read_text() + file.read_text().splitlines()[2])
    job = {"model": tiny, "pairs": file}
    with sweeping(StandIn(steering=0.006, spread=2)) as sweep:
        sweep(job, folder / "run", budget=300, limit=9)
        sweep(job, folder / "run", budget=1500, stop_after=20)
        return sweep(job, folder / "run", budget=1500)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("flags", [(), ("--attempts",), ("--published",)])
def test_an_export_in_chunks_is_the_whole_one(run, cli, tmp_path, monkeypatch, suffix, flags):
    whole, chunked = tmp_path / f"whole.{suffix}", tmp_path / f"chunked.{suffix}"
    count = run.attempts().height if "--attempts" in flags else 23
    assert f"Wrote {count} rows" in cli("export", run.location, *flags, "--to", whole).err
    monkeypatch.setattr("sweeper.results.run.CHUNK_ROWS", 5)
    assert f"Wrote {count} rows" in cli("export", run.location, *flags, "--to", chunked).err
    if suffix == "parquet":
        assert pl.read_parquet(chunked).equals(pl.read_parquet(whole))
    else:
        assert chunked.read_bytes() == whole.read_bytes()


def test_a_report_in_chunks_has_the_same_numbers_and_rows(run, monkeypatch):
    def numbers():
        (subject,) = name_subjects([run])
        rows = make_table_data([subject])["runs"][0]["rows"]
        return [chart.numbers(subject).to_dicts() for chart in CHARTS], json.dumps(rows)

    whole = numbers()
    monkeypatch.setattr("sweeper.results.run.CHUNK_ROWS", 5)
    assert numbers() == whole


def test_the_curve_by_budget_follows_each_pairs_spending_across_parts(run):
    assert len(list(Path(run.location, "attempts").iterdir())) > 2
    attempts = run.attempts().with_columns(spent=pl.col("model_tokens").cum_sum().over("pair_id"))
    points = aggregates.compute_epsilon_by_budget(*name_subjects([run]))
    assert points["model_tokens"].max() == attempts["spent"].max()
    assert points["model_tokens"].min() == attempts["spent"].min()
    for budget, k, epsilon in points.rows():
        hits = attempts.filter("reached", pl.col("spent") <= budget)
        hits = hits.filter(pl.col("prompt_ids").list.len() <= k)["pair_id"]
        assert epsilon == pytest.approx(1 - run.pairs()["pair_id"].is_in(hits.implode()).mean())


def test_an_export_that_is_cut_short_leaves_the_old_file_and_nothing_else(tmp_path):
    def chunks():
        yield pl.DataFrame({"k": [1]})
        raise KeyboardInterrupt

    (file := tmp_path / "results.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(chunks(), str(file))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
