"""Each kind of report with its figures rendered, and its table through LaTeX."""

import shutil
import subprocess

import pytest

from sweeper import open_run
from tests.support.reports import FIXTURE, altered, brief_report, imported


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
    (report / "p.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    )
    options = {"cwd": report, "capture_output": True, "text": True, "errors": "replace"}
    command = [
        "pdflatex",
        "-no-shell-escape",
        "-halt-on-error",
        "-interaction=nonstopmode",
        "p.tex",
    ]
    done = subprocess.run(command, **options)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout
    text = " ".join(
        subprocess.run(["pdftotext", "-layout", "p.pdf", "-"], **options).stdout.split()
    )
    curve = dict(runs[0].curve()["k", "epsilon"].rows())
    assert "n ε(0) ε(1) ε(3) ε(10)" in text
    assert f"12 {' '.join(f'{curve[k]:.3f}' for k in (0, 1, 3, 10))}" in text
    for phrase in ("2,500 0.750 0.500 <0.001 <0.001", "0.0001 against 0.5", "not replayed", "&%$#"):
        assert phrase in text
