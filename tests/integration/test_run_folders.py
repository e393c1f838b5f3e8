"""What people do to run folders: copy one over another, write into them, move them."""

import json
import shutil
import time
from pathlib import Path

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper import RunError, open_run
from sweeper.experiments.stages import ClimbStage
from sweeper.store import lease
from sweeper.store.attempt_log import AttemptLog
from tests.support import models
from tests.support.helpers import write_pairs
from tests.support.sweeps import files_of, sweeping


@pytest.fixture(scope="module")
def run():
    with sweeping(StandIn()) as run:
        yield run


@pytest.fixture
def job(tiny, tmp_path):
    pairs, runtime = write_pairs(tmp_path / "p.jsonl", 30), {"commit_seconds": 0.001}
    return {"model": tiny, "pairs": pairs, "budget": 600, "replicas": 1, "runtime": runtime}


def test_a_run_copied_over_another_is_itself(run, job, tmp_path, cli):
    copied, _ = run(job, tmp_path / "a"), run(job, tmp_path / "b", seed=1)
    strangers = [f"attempts/{part.name}" for part in sorted((tmp_path / "b/attempts").iterdir())]
    shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
    done = cli("status", tmp_path / "b", "--json")
    assert json.loads(done.out)["stranger_parts"] == strangers
    assert f"{strangers[0]} is from another run, and is ignored" in done.err
    assert open_run(tmp_path / "b").results().equals(copied.results())
    raised = [run(tmp_path / name, budget=3000).results() for name in "ab"]
    assert raised[0].equals(raised[1])
    assert all((tmp_path / "b" / name).exists() for name in strangers)


def test_no_output_replaces_a_runs_files_or_an_input(run, job, tmp_path, cli, monkeypatch):
    run(job, tmp_path / "run")
    run(job, tmp_path / "other")
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("run")
    Path("texts").mkdir()
    pl.DataFrame({"text": models.corpus().splitlines()}).write_parquet("texts/train.parquet")
    cli("export", "run", "--published", "--to", "table.csv")
    cli("import", "table.csv", "--out", "imported")
    before, part = files_of(tmp_path), min(Path("run/attempts").iterdir())
    pairs = ("pairs", "--model", job["model"])
    for *command, message in [
        ("export", "run", "--to", "run/pairs.parquet", "keeps its own data"),
        ("export", "run", "--to", "link/attempts/../pairs.parquet", "keeps its own data"),
        ("export", "run", "--to", f"file://{tmp_path}/other/pairs.parquet", "keeps its own data"),
        ("export", "run", "--attempts", "--to", part, "keeps its own data"),
        ("export", "run", "--to", "p.jsonl", "were read from it"),
        ("export", "imported", "--to", "./table.csv", "were read from it"),
        (*pairs, "--to", "run/pairs.parquet", "keeps its own data"),
        (*pairs, "--pairs", "p.jsonl", "--limit", 3, "--to", tmp_path / "p.jsonl", "read from it"),
        (
            *pairs,
            "--set",
            "pairs.corpus=texts/train.parquet",
            "--to",
            "texts/train.parquet",
            "read from it",
        ),
        (
            *pairs,
            "--set",
            "pairs.dataset.path=texts",
            "--to",
            "texts/train.parquet",
            "read from it",
        ),
    ]:
        done = cli(*command)
        assert (done.code, message in done.err) == (2, True), command
    assert files_of(tmp_path) == before
    for name in ("run/results.csv", "run/results.csv", "pairs.parquet", "attempts/all.parquet"):
        assert cli("export", "run", "--to", name).code == 0


@pytest.mark.parametrize("harm", ["move", "delete", "replace"])
def test_a_folder_that_goes_from_under_its_driver_stops_it(run, job, tmp_path, monkeypatch, harm):
    calm, out, commit = run(job, tmp_path / "calm"), tmp_path / "run", ClimbStage.commit
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    left_behind = []

    def harmful(sweep):
        if not left_behind and (out / "attempts").exists():
            out.rename(tmp_path / "moved")
            if harm == "delete":
                shutil.rmtree(tmp_path / "moved")
            if harm == "replace":
                shutil.copytree(tmp_path / "calm", out)
            left_behind.append(files_of(out))
            time.sleep(0.3)  # some heartbeats
        commit(sweep)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="was moved or deleted"):
        patch.setattr(ClimbStage, "commit", harmful)
        run(job, out)
    assert (out.exists(), [files_of(out)]) == (harm == "replace", left_behind)
    if harm == "move":
        assert open_run(tmp_path / "moved").status()["pending"] > 0
        assert run(tmp_path / "moved").results().equals(calm.results())


@pytest.fixture
def undisturbed(run, job, tmp_path_factory):
    return run(job, tmp_path_factory.mktemp("calm")).results()


def test_a_damaged_part_is_set_aside_and_its_work_redone(run, job, undisturbed, tmp_path):
    run(job, tmp_path)
    victim = sorted((tmp_path / "attempts").iterdir())[0]
    victim.write_bytes(victim.read_bytes().replace(b"PAR1", b"PAR2", 1))
    status = open_run(tmp_path).status()
    assert (status["damaged_parts"], status["pending"] > 0) == ([f"attempts/{victim.name}"], True)
    assert run(job, tmp_path).results().equals(undisturbed)
    assert (tmp_path / "damaged" / f"{victim.name}.damaged").exists()


def test_an_outage_stops_the_run_cleanly_and_it_resumes(
    run, job, undisturbed, tmp_path, monkeypatch
):
    append, calls = AttemptLog.append, []

    def failing(log, frame):
        calls.append(frame)
        if len(calls) > 1:
            raise OSError("the store is down")
        append(log, frame)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="the store is down"):
        patch.setattr(AttemptLog, "append", failing)
        run(job, tmp_path, runtime={"commit_seconds": 0.001, "store_retry_seconds": 2})
    assert len(calls) > 3
    assert run(job, tmp_path).results().equals(undisturbed)
