"""Importing, exporting and reporting on runs that need no search."""

import json
import shutil

import polars as pl
import pytest

from sweeper import open_run
from tests.support.helpers import data, thorough
from tests.support.reports import FIXTURE, Page

PUBLISHED = {
    "gpt2-ground-truth": (4000, [24.525, 36.20, 48.475, 58.35, 88.075, 96.30, 98.90, 99.625]),
    "falcon-7b-ground-truth": (5000, [42.08, 61.70, 76.22, 82.16, 90.22, 94.36, 96.24, 97.16]),
    "llama-7b-ground-truth": (5000, [40.34, 61.42, 72.36, 76.30, 90.88, 95.00, 97.30, 98.64]),
    "falcon-40b-ground-truth": (500, [43.80, 69.20, 82.00, 86.20, 90.40, 94.00, 95.60, 97.00]),
    "falcon-7b-top75": (1875, [1.33, 9.23, 25.28, 36.96, 54.99, 73.01, 83.15, 89.39]),
    "llama-7b-top75": (1875, [1.33, 16.37, 32.32, 39.04, 56.00, 68.11, 78.45, 85.49]),
    "falcon-7b-uniform": (616, [0.49, 0.49, 3.08, 7.47, 15.10, 28.57, 37.82, 46.43]),
}


@pytest.mark.parametrize(
    "name", ["falcon-7b-top75", *thorough(*sorted(PUBLISHED.keys() - {"falcon-7b-top75"}))]
)
def test_an_imported_table_gives_its_published_curve(cli, tmp_path, name):
    assert cli("import", data(f"magic-words/{name}.csv"), "--out", tmp_path / "run").code == 0
    status = json.loads(cli("status", tmp_path / "run", "--json").out)
    assert status["pairs"] == PUBLISHED[name][0]
    assert [100 - 100 * p["epsilon"] for p in status["curve"]] == pytest.approx(
        PUBLISHED[name][1], abs=0.006
    )
    assert not open_run(tmp_path / "run").results()["verified"].any()
    if name == "falcon-7b-top75":  # by row, it would be 88.0 to 90.8%
        assert (status["curve"][-1]["low"], status["curve"][-1]["high"]) == pytest.approx(
            (0.06, 0.16), abs=0.015
        )
    cli("export", tmp_path / "run", "--published", "--to", tmp_path / "again.csv")
    cli("import", tmp_path / "again.csv", "--out", tmp_path / "again")
    assert open_run(tmp_path / "again").status()["curve"] == status["curve"]


def test_a_report_has_every_figure_and_says_what_it_means(cli, tmp_path):
    assert cli("report", FIXTURE, "--out", tmp_path).code == 0
    names = [
        "epsilon",
        "epsilon_by_state_length",
        "epsilon_by_target_length",
        "log_epsilon",
        "k_by_base_loss",
        "k_by_base_rank",
        "prompt_tokens",
        "epsilon_by_budget",
    ]
    for name in names:
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    run, page = open_run(FIXTURE), Page(tmp_path / "index.html")
    results, epsilon = run.results(), run.curve()["epsilon"]
    assert pl.read_csv(tmp_path / "epsilon.csv")["epsilon"].to_list() == pytest.approx(
        epsilon.to_list()
    )
    at_the_end = pl.read_csv(tmp_path / "epsilon_by_budget.csv").filter(k=2)["epsilon"]
    assert at_the_end[-1] == pytest.approx(epsilon[2])
    assert at_the_end[0] > at_the_end[-1]
    copied = results.filter(pl.col("k") > 0)["spells_target"].mean()
    for phrase in (
        "upper bound",
        f"{results.height} pairs of",
        "k = 0 pairs",
        f"{copied:.1%} of the witnesses",
    ):
        assert phrase in page.text
    assert [tag["src"][:5] for _, tag in page.tags if "src" in tag] == ["data:"] * len(names)
    assert all(tag["href"].startswith(("data:", "#")) for _, tag in page.tags if "href" in tag)


def test_a_run_with_nothing_finished_has_no_curve_but_still_a_report(cli, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run", ignore=shutil.ignore_patterns("attempts"))
    assert json.loads(cli("status", folder, "--json").out)["curve"] == []
    assert cli("export", folder, "--to", tmp_path / "out.csv").code == 0
    assert cli("report", folder).code == 0
    page = Page(folder / "report" / "index.html")
    assert "only the first 0 of" in page.text
    assert "figure" not in dict(page.tags)
    assert pl.read_csv(folder / "report" / "epsilon.csv").is_empty()
