"""A search of one's own: finding it, giving it numbers, and seeing where it went wrong."""

import json
import re
import sys

import pytest

from actors.executor import RayExecutor
from actors.pool import Pool
from benchmarks.stand_in import StandIn
from sweeper import InputError, RunError, open_run, reach
from tests.support import models
from tests.support.helpers import ROOT, write_pairs
from tests.support.sweeps import sweeping

pytestmark = pytest.mark.usefixtures("shared_ray")

SEARCHES = """
from sweeper.search import Neighbours, Score

def constant(context, *, lr=None):
    assert lr == 0.001, repr(lr)
    yield Score([[TOKEN] * context.k])

def divide():
    return 1 / 0

def broken(context):
    yield Score([[1] * context.k])
    divide()

def idle(context):
    while True:
        yield Neighbours(5)

def thorough(context):
    for _ in range(3):
        for token in range(900):
            yield Neighbours(token % 300)
        yield Score([[1] * context.k])

def too_long(context):
    yield Score([[1] * 99])
"""


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def run(shared_ray):
    with sweeping(StandIn(free=0, steering=0), RayExecutor) as run:
        yield run


@pytest.fixture
def job_file(tiny, tmp_path):
    def write(rung, token=7):
        (folder := tmp_path / f"job-{token}").mkdir(exist_ok=True)
        (folder / "own.py").write_text(SEARCHES.replace("TOKEN", str(token)))
        write_pairs(folder / "p.jsonl", 3)
        keys = f"model: {tiny}, pairs: p.jsonl, replicas: 1, ladder: [{{k: 2, {rung}}}]"
        (folder / "job.yaml").write_text(f"{{{keys}}}")
        return folder / "job.yaml"

    return write


def test_each_job_file_finds_the_search_beside_it_also_on_resuming(run, job_file, tmp_path):
    for token in (7, 8):
        file = job_file("method: 'own:constant', params: {lr: 1e-3}", token)
        run(file, tmp_path / str(token), stop_after=2)
        tried = run(tmp_path / str(token), search_path=file.parent).attempts().filter(k=2)
        assert tried["prompt_ids"].to_list() == [[token, token]] * 3


@pytest.mark.parametrize("version", [2, 3])
def test_a_folder_cannot_have_its_code_imported(
    run, job_file, tiny, tmp_path, cli, monkeypatch, version
):
    file, out = job_file("method: 'own:thorough'"), tmp_path / "run"
    manifest = run(file, out).manifest
    manifest["job"] |= {"search_path": str(out), "model": tiny}
    manifest["job"]["ladder"][0]["method"] = "planted:thorough"
    (out / "manifest.json").write_text(json.dumps(manifest | {"format_version": version}))
    (out / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{SEARCHES}")
    monkeypatch.chdir(out)  # where Python would find it with no search_path at all
    for flags in ([], ["--out", tmp_path / "again"], ["--set", "trust_remote_code=true"]):
        refused = cli("run", out, *flags)
        assert (refused.code, "--set search_path=FOLDER" in refused.err) == (2, True)
    for command in ("fetch", "status", "verify"):
        assert cli(command, out).code == 0
    assert not (tmp_path / "ran").exists()
    run(out, tmp_path / "again", search_path=out)
    assert (tmp_path / "ran").exists()


def test_a_traceback_is_stored_and_shown_once(run, job_file, tmp_path, cli):
    run(job_file("method: 'own:broken'"), tmp_path / "run")
    status = json.loads(cli("status", tmp_path / "run", "--json").out)
    assert (status["failed"], status["ended"]) == (3, "failed")
    assert 'own.py", line 9, in divide\n    return 1 / 0' in status["failures"][0]["traceback"]
    assert open_run(tmp_path / "run").attempts()["traceback"].count() == 3
    assert cli("status", tmp_path / "run").out.count("return 1 / 0\n") == 1


@pytest.mark.parametrize(
    ("name", "error", "line"),
    [
        ("idle", "asked for Neighbours 1,003 times without scoring", "yield Neighbours(5)"),
        ("too_long", "at most 2", "yield Score([[1] * 99])"),
    ],
)
def test_the_referee_ends_a_wrong_search_and_names_its_line(
    run, job_file, tmp_path, monkeypatch, name, error, line
):
    monkeypatch.setattr(Pool, "_lose", lambda *_, **__: pytest.fail("a replica was lost"))
    failure = run(job_file(f"method: 'own:{name}'"), tmp_path / "run").status()["failures"][0]
    assert error in failure["error"]
    assert line in failure["traceback"]


def test_a_search_may_ask_for_many_neighbours_between_scores(run, job_file, tmp_path):
    assert run(job_file("method: 'own:thorough'"), tmp_path / "run").status()["not_reached"] == 3


def test_reach_and_a_failed_import_show_their_lines_too(job_file, tiny, cli):
    file = job_file("method: 'own:broken'")
    ladder = [{"method": "own:broken", "k": 2}]
    with pytest.raises(RunError, match=r"(?s)ZeroDivisionError.*in divide"):
        reach(tiny, [40, 41], [77], ladder=ladder, search_path=file.parent)
    assert (
        "    return 1 / 0\n"
        in cli(
            "reach",
            "--x0",
            "a",
            "--y",
            "c",
            "--model",
            tiny,
            "--set",
            f"ladder={ladder}",
            "--set",
            f"search_path={file.parent}",
        ).err
    )
    (file.parent / "late.py").write_text("\nundefined_name\n")
    with pytest.raises(InputError, match=r'(?s)cannot import.*late.py", line 2'):
        reach(tiny, [40], [77], ladder=[{"method": "late:x", "k": 2}], search_path=file.parent)


@pytest.mark.usefixtures("blank_figures")
def test_the_search_in_the_docs_runs(ray_cli, tiny, tmp_path):
    page = (ROOT / "docs" / "python.md").read_text().partition("## Your own search")[2]
    for language, name in (("python", "my_search.py"), ("yaml", "job.yaml")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.S)[1])
    pairs, out = write_pairs(tmp_path / "p.jsonl", 8), tmp_path / "run"
    done = ray_cli(
        "run",
        tmp_path / "job.yaml",
        "--model",
        tiny,
        "--pairs",
        pairs,
        "--out",
        out,
        "--replicas",
        1,
    )
    assert done.code == 0, done.err
    run = open_run(out)
    assert "my_search:random_search" in run.results()["method"]
    assert run.curve()["k"].max() > 10
    models.assert_witnesses_hold(models.tiny_model(), run.results())
