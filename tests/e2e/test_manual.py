"""The manual, followed as it is written."""

import re
import sys

import nbclient
import nbformat
import polars as pl

from sweeper import open_run
from tests.support.helpers import ROOT
from tests.support.ray_heads import BIN

# The environment is there already, and `make test` is what runs this.
_PREAMBLE = f"""set -e
python3() {{ [ "$*" = "-m venv .venv" ]; mkdir -p .venv/bin; touch .venv/bin/activate; }}
make() {{
  [ "$1" = sweep ] || set -- --dry-run "$@"
  command make -C {ROOT} -o {sys.prefix}/installed VENV={sys.prefix} OUT="$PWD/runs/first" "$@"
}}
pip() {{ (here=$PWD; cd {ROOT}; command pip "$@" --no-deps --no-build-isolation -t "$here/site"); }}
"""


def followed(page, folder, family):
    """What each of its blocks prints."""
    family.environment["PATH"] = f"{BIN}:{family.environment['PATH']}"
    said = []
    for kind, code in re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        command = {"sh": ("bash", "-c", _PREAMBLE + code), "python": (sys.executable, "-c", code)}
        done = family.run(*command[kind], cwd=folder)
        assert done.returncode == 0, code + done.stderr
        said.append(done.stdout)
    return said


def test_the_readme(tmp_path, family):
    installed, swept, snippet = followed("README.md", tmp_path, family)
    assert "40 pairs" in swept and "the model then says" in swept
    assert "␣sky␣green" in installed and snippet == " sky green\n"
    assert pl.read_csv(tmp_path / "first.csv").height == 40


def test_the_tutorial(tmp_path, family):
    said = followed("docs/tutorial.md", tmp_path, family)
    assert "␣the␣owl" in said[0] and "prompt.forbid_text" in said[2]
    run = open_run(tmp_path / "runs/mine")
    assert run.manifest["budgets"] == [5000, 10000]
    assert run.results().filter(k=0)["y"].to_list() == [" dog"]


def test_the_notebook(monkeypatch):
    monkeypatch.setenv("PATH", str(BIN), prepend=":")
    notebook = nbformat.read(ROOT / "examples/first-steps.ipynb", 4)
    nbclient.NotebookClient(notebook).execute()
    results = (own for cell in notebook.cells for own in cell.get("outputs", ()))
    _, replayed, run, _, plot = (own.data for own in results if own.output_type == "execute_result")
    assert replayed["text/plain"] == "' green'"
    assert "4 of 4 pairs" in run["text/html"] and "image/png" in plot
