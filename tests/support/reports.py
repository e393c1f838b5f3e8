"""Runs to report on that need no search."""

import csv
import json
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from unittest.mock import patch

from sweeper import open_run
from sweeper.execution.local import LocalExecutor
from sweeper.experiments.base import run_experiment
from sweeper.experiments.import_table import ImportExperiment
from sweeper.report import page
from tests.support.helpers import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"
HOSTILE = ["</td><script>alert(1)</script>", "=1+1", "$\\frac{$ \x1b[2J", "@SUM(A1)", " -2\n"]


def write_published(path, rows):
    """Each row is a state and a target, as text and as ids, and a witness or None."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        pair = ["question", "question_ids", "answer", "answer_ids"]
        writer.writerow([*pair, "best_prompt_ids", "base_correct", "prompt_correct"])
        for *pair, prompt in rows:
            writer.writerow([*pair, prompt or [], prompt == [], prompt is not None])
    return path


def imported(table, rows):
    experiment = ImportExperiment(write_published(table, rows), str(table.with_suffix("")))
    return open_run(run_experiment(experiment, LocalExecutor()))


def altered(folder, change):
    """A copy of the fixture, after `change` has had its manifest."""
    path = shutil.copytree(FIXTURE, folder) / "manifest.json"
    change(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    return open_run(folder)


def brief_report(runs, out, decode=None, figures=()):
    """With only these figures, as drawing takes most of a report's time."""
    charts = [
        chart if chart.name in figures else replace(chart, is_wanted=lambda numbers: False)
        for chart in page.CHARTS
    ]
    with patch.object(page, "CHARTS", charts):
        page.write_report(runs, str(out), decode)
    return out


def with_manifest(run, **fields):
    """The same run, opened again as if its manifest had these fields."""
    run = open_run(run.location)
    run.stored = replace(run.stored, manifest=run.stored.manifest.update(fields))
    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def compile_latex(folder, body):
    """Typeset an article as p.pdf, and return pdflatex's log."""
    (folder / "p.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    )
    command = [
        "pdflatex",
        "-no-shell-escape",
        "-halt-on-error",
        "-interaction=nonstopmode",
        "p.tex",
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    return done.stdout
