"""Each kind of report with its figures rendered, and its table through LaTeX."""

import shutil
import subprocess

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper import open_run
from tests.support.helpers import write_pairs
from tests.support.old_folders import FIXTURES
from tests.support.reports import (
    FIXTURE,
    HOSTILE,
    Page,
    altered,
    brief_report,
    compile_latex,
    imported,
    write_published,
)
from tests.support.sweeps import audit, sweeping


def test_the_latex_table_compiles_and_fits_the_page(tmp_path):
    if not all(map(shutil.which, ("pdflatex", "pdftotext"))):
        pytest.skip("needs pdflatex and pdftotext on PATH")
    odd = '[a]_&%$#{\\input x}~^<|>--"é模'
    table = [("x", [n], "y", [1], [2] * (n % 4) if n else None) for n in range(2500)]
    runs = [
        open_run(FIXTURE),
        altered(
            tmp_path / ("long" * 12), lambda manifest: manifest["identity"].update(min_margin=0.5)
        ),
        imported(tmp_path / f"{odd}.csv", table),
    ]
    report = brief_report(runs, tmp_path / "report")
    body = r"\begin{table}\input{table.tex}\caption{Reach}\end{table}"
    assert "Overfull" not in compile_latex(report, body)
    options = {"cwd": report, "capture_output": True, "text": True, "errors": "replace"}
    text = " ".join(
        subprocess.run(["pdftotext", "-layout", "p.pdf", "-"], **options).stdout.split()
    )
    curve = dict(runs[0].curve()["k", "epsilon"].rows())
    assert "n ε(0) ε(1) ε(3) ε(10)" in text
    assert f"12 {' '.join(f'{curve[k]:.3f}' for k in (0, 1, 3, 10))}" in text
    for phrase in ("2,500 0.750 0.500 <0.001 <0.001", "against 0.5", "not replayed", "&%$#"):
        assert phrase in text


def test_overlaid_runs_get_a_paired_difference_and_tokens_stay_text(cli, tmp_path):
    results = open_run(FIXTURE).results().unique("pair_id", maintain_order=True)
    pairs = zip(HOSTILE, results["x0_ids", "y_ids"].rows(), strict=False)
    write_published(tmp_path / "table.csv", [(text, x0, text, y, [1]) for text, (x0, y) in pairs])
    other = tmp_path / "_a&b$\\x$<i>"
    cli("import", tmp_path / "table.csv", "--out", other)
    done = cli("report", FIXTURE, other, "--out", tmp_path / "report")
    assert "differ in strategy" in done.err
    assert "differ in budget" in done.err
    difference = pl.read_csv(tmp_path / "report" / "paired_difference.csv").filter(k=1)
    assert difference["pairs", "difference"].row(0) == pytest.approx(
        (5, -(results["k"][:5].fill_null(9) > 1).mean())
    )
    page = Page(tmp_path / "report" / "index.html")
    assert [tag for tag, _ in page.tags if tag in ("script", "i")] == ["script"] * 2
    assert other.name in page.text
    assert set(pl.read_csv(tmp_path / "report" / "epsilon.csv")["run"]) == {"format-1", other.name}
    cli("export", other, "--to", tmp_path / "out.csv")
    assert [text[0] for text in pl.read_csv(tmp_path / "out.csv")["y"]] == ["<", "'", "$", "'", "'"]
    cli("export", other, "--to", tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet")["y"].to_list() == HOSTILE


def assert_rendered(report, name):
    assert (report / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert (report / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_an_audit_has_its_figure(tiny, tmp_path):
    job = {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 20), "budget": 500}
    with sweeping(StandIn(steering=0.01, spread=2)) as sweep:
        audit(run := sweep(job, tmp_path / "run"), 5, 4, {}, sweep.executor)
    assert_rendered(brief_report([open_run(run.location)], tmp_path, figures=["audit"]), "audit")


def test_a_universal_run_has_its_figure(cli, tmp_path):
    assert cli("report", FIXTURES / "format-2-spaced/universal", "--out", tmp_path).code == 0
    assert_rendered(tmp_path, "universal")


def test_an_exploration_has_its_figure(cli, tiny, tmp_path):
    assert cli("explore", "--model", tiny, "--x0", "a", "--k", 1, "--out", tmp_path).code == 0
    assert (tmp_path / "reachable.png").read_bytes().startswith(b"\x89PNG")
