"""Each kind of run gives the results that are frozen in tests/golden.

Only a change that raises SEARCH_VERSION may alter them. To freeze them again, run this file with
SWEEPER_FREEZE=1, and read the diff.
"""

import json
import os

import pytest

from sweeper.config.study import load_study
from sweeper.execution.local import LocalExecutor
from sweeper.experiments.base import run_experiment
from sweeper.experiments.verify import VerifyExperiment
from sweeper.planning.request import make_request
from sweeper.results.compression import read_controls
from tests.support.helpers import ROOT
from tests.support.sweeps import audit, study, sweep, universal

GOLDEN = ROOT / "tests/golden"
JOB = {"model": str(ROOT / "tests/fixtures/format-2-spaced/model"), "max_k": 3, "budget": 700}
STATES = ["The river rose", "She opened the door", "It was late, and", "We walked to"]
RANKED = {"corpus": str(GOLDEN / "corpus.txt"), "states": 3, "lengths": [4], "targets": "top"}
TEXTS = [[129, 142, 447], [227, 227, 227], [60, 61, 62]]
"""The model says the first two after a short prompt."""


@pytest.fixture(scope="module")
def executor():
    with LocalExecutor() as executor:
        yield executor


@pytest.fixture(scope="module")
def base_job():
    return JOB


@pytest.fixture(scope="module")
def swept(executor, base_job, tmp_path_factory):
    pairs = RANKED | {"per_state": 5}
    job = base_job | {"pairs": pairs, "out": tmp_path_factory.mktemp("sweep")}
    sweep(make_request(job, {"budget": 150, "limit": 10}), executor)
    return sweep(make_request(job, {}), executor)


def pairs_file(folder, rows):
    (file := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return file


def export_of(run):
    return {
        "results": run.results().to_dicts(),
        "attempts": run.attempts()["row", "method", "k", "prompt_ids", "model_tokens"].rows(),
        "curve": run.curve().to_dicts(),
    }


def assert_close(now, frozen, path):
    """Floats within another processor's rounding, and all else exactly."""
    if isinstance(frozen, dict):
        assert list(now)[: len(frozen)] == list(frozen), path  # new columns come last
        for key, value in frozen.items():
            assert_close(now[key], value, f"{path}.{key}")
    elif isinstance(frozen, list):
        assert len(now) == len(frozen), path
        for place, value in enumerate(frozen):
            assert_close(now[place], value, f"{path}[{place}]")
    else:
        expected = pytest.approx(frozen, abs=1e-4) if isinstance(frozen, float) else frozen
        assert now == expected, path


def assert_golden(name, tables):
    """Each line of the file is a table's name and one of its rows."""
    file = GOLDEN / f"{name}.jsonl"
    lines = [json.dumps([table, row]) for table, rows in tables.items() for row in rows]
    if os.environ.get("SWEEPER_FREEZE"):
        file.write_text("\n".join(lines) + "\n")
    frozen = file.read_text().splitlines()
    assert_close(list(map(json.loads, lines)), list(map(json.loads, frozen)), name)


def test_a_sweep_that_grew(swept):
    assert_golden("sweep", export_of(swept))


def test_an_audit(swept, executor):
    assert_golden("audit", {"findings": [audit(swept, 4, 3, {}, executor)]})


def test_a_replay_of_the_sweep(swept, executor):
    verdict = run_experiment(VerifyExperiment(swept, {"replicas": 1}), executor)
    assert (verdict["held"], verdict["missed"]) == (swept.status()["reached"], 0)
    assert verdict["curve"] == swept.curve().to_dicts()


def test_a_universal_run(executor, base_job, tmp_path):
    pairs = pairs_file(tmp_path, [{"x0": state, "y_ids": [227]} for state in STATES])
    job = base_job | {"pairs": pairs, "max_k": 2, "budget": 3000, "out": tmp_path / "run"}
    job["prompt"] = {"placement": "after"}
    findings = universal(make_request(job, {}, "universal"), 0.25, executor).summarise()
    assert_golden("universal", {"findings": [findings | {"out": None}]})


def test_a_memorisation_run(executor, base_job, tmp_path):
    texts = pairs_file(tmp_path, [{"y_ids": ids} for ids in TEXTS])
    job = base_job | {"pairs": texts, "prompt": {"placement": "alone"}, "controls": 2}
    run = sweep(make_request(job, {"out": tmp_path / "run"}), executor)
    controls = read_controls(run)["y_ids", "k", "compresses", "model_tokens"].to_dicts()
    assert_golden("memorisation", export_of(run) | {"controls": controls})


def test_a_study(executor, base_job, tmp_path):
    pairs = RANKED | {"states": 1, "per_state": 3}
    vary = {"seed": [0, 1], "prompt.placement": ["before", "after"]}
    (file := tmp_path / "study.yaml").write_text(
        json.dumps(base_job | {"pairs": pairs, "vary": vary})
    )
    runs = study(load_study(file, {"out": tmp_path / "study"}), executor).runs
    assert_golden("study", {name: run.results().to_dicts() for name, run in runs.items()})
