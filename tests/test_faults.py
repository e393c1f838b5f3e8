"""Scheduling under faults: real Ray, with an exact stand-in for the model."""

import json
import shutil
import socket
import sys

import polars as pl
import pytest

from actors.pool import Pool
from benchmarks.stand_in import StandIn
from sweeper import InputError, RunError, open_run
from sweeper.store.attempt_log import AttemptLog
from tests.support import faulty_engines, models
from tests.support.helpers import family_of_processes, free_port, wait_for, write_pairs
from tests.support.sweeps import sweep_once, sweeping

pytestmark = pytest.mark.usefixtures("shared_ray")


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    pairs = write_pairs(tmp_path_factory.mktemp("pairs") / "p.jsonl", 30)
    return {"model": tiny, "pairs": pairs, "budget": 2000, "replicas": 2}


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory, shared_ray):
    return run(job, tmp_path_factory.mktemp("calm"), StandIn(), replicas=1).results()


def run(job, out, loader, **changes):
    return sweep_once({**job, "out": out, **changes}, loader)


def poisoned(undisturbed, tmp_path, harm):
    (tmp_path / "switch").touch()
    return faulty_engines.Poisoned(
        state=tuple(undisturbed["x0_ids"][7]), harm=harm, switch=str(tmp_path / "switch")
    )


@pytest.mark.parametrize(
    ("harm", "error"), [("exit", "killed its replica"), ("raise", "device-side assert")]
)
def test_a_pair_that_kills_replicas_fails_alone_and_can_be_retried(
    job, undisturbed, tmp_path, harm, error
):
    engine = poisoned(undisturbed, tmp_path, harm)
    results = run(job, tmp_path / "run", engine).results()
    assert results["status"][7] == "failed"
    assert error in results["error"][7]
    traceback = open_run(tmp_path / "run").status()["failures"][0]["traceback"]
    assert ("faulty.py" if harm == "raise" else "its last words") in traceback
    assert results.remove(row=7).equals(undisturbed.remove(row=7))
    (tmp_path / "switch").unlink()
    assert run(job, tmp_path / "run", engine).status()["failures"][0]["row"] == 7
    assert run(job, tmp_path / "run", engine, retry_failed=True).results().equals(undisturbed)


def test_preemption_never_counts_against_a_pair(job, undisturbed, tmp_path, monkeypatch):
    losses = []

    def preempted(*_):
        losses.append(1)
        if len(losses) == 6:  # twice the tries that a pair has
            (tmp_path / "switch").unlink()
        return True

    monkeypatch.setattr("actors.pool.Pool._was_preempted", preempted)
    engine = poisoned(undisturbed, tmp_path, "exit")
    assert run(job, tmp_path / "run", engine).results().equals(undisturbed)


def test_idle_replicas_are_released_in_the_long_tail(job, tmp_path, monkeypatch):
    sizes, resize = [], Pool.resize

    def watched(pool, useful):
        resize(pool, useful)
        sizes.append((useful, len(pool.ready)))

    monkeypatch.setattr(Pool, "resize", watched)
    (tmp_path / "p.jsonl").write_text(
        "".join(json.dumps({"x0_ids": [1] * n, "y_ids": [2]}) + "\n" for n in (1, 2))
    )
    engine = faulty_engines.SlowOnOne(state=(1,))
    run(
        job,
        tmp_path / "run",
        engine,
        pairs=tmp_path / "p.jsonl",
        budget=250,
        runtime={"idle_seconds": 0.2},
    )
    assert (2, 2) in sizes
    assert sizes[-1] == (1, 1)


def test_a_fault_that_hits_every_pair_stops_the_run(job, tmp_path, monkeypatch):
    monkeypatch.setattr("actors.driver._LOSSES_IN_A_ROW", 4)
    with pytest.raises(RunError, match=r"keep dying.*no kernel image"):
        run(job, tmp_path, faulty_engines.Broken())


def test_a_hung_replica_is_replaced(job, undisturbed, tmp_path):
    engine = poisoned(undisturbed, tmp_path, "hang")
    assert (
        run(job, tmp_path / "run", engine, runtime={"hang_seconds": 3})
        .results()
        .equals(undisturbed)
    )
    assert not (tmp_path / "switch").exists()


@pytest.mark.parametrize(
    ("loader", "error"),
    [
        (faulty_engines.cannot_load, "OSError: the weights are torn"),
        (faulty_engines.crashes_on_loading, ""),
    ],
)
def test_a_model_that_cannot_load_stops_the_run(job, tmp_path, loader, error):
    with pytest.raises(RunError, match=f"could not load the model: {error}"):
        run(job, tmp_path, loader)
    assert open_run(tmp_path).status()["pending"] == 30


def test_loading_has_a_deadline_of_its_own(job, tmp_path):
    runtime = {"load_seconds": 0.5, "replica_wait_seconds": 86400}
    with pytest.raises(RunError, match=r"could not load the model.*load_seconds"):
        run(job, tmp_path, faulty_engines.hangs_on_loading, replicas=1, runtime=runtime)


def test_weights_are_fetched_before_a_replica_is_asked_for(job, tmp_path, monkeypatch):
    shutil.copytree(job["model"], tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.delattr(Pool, "resize")
    with pytest.raises(InputError, match="no weights"):
        run(job, tmp_path / "run", StandIn(), model=str(tmp_path / "m"))


def test_a_request_that_no_node_meets_is_reported_and_ends(cli, job, tmp_path):
    flags = ["--model", job["model"], "--pairs", job["pairs"], "--out", tmp_path, "--gpus", 8]
    done = cli("run", *flags, "--set", "runtime.replica_wait_seconds=2")
    assert done.code == 1
    assert "waiting for a node with 1 CPU(s) and 8 GPU(s); giving up in" in done.err
    assert "No node offered" in done.err


def test_a_damaged_part_is_set_aside_and_its_work_redone(job, undisturbed, tmp_path):
    run(job, tmp_path, StandIn(), runtime={"commit_seconds": 0.001})
    victim = sorted((tmp_path / "attempts").iterdir())[0]
    victim.write_bytes(victim.read_bytes().replace(b"PAR1", b"PAR2", 1))
    status = open_run(tmp_path).status()
    assert (status["damaged_parts"], status["pending"] > 0) == ([f"attempts/{victim.name}"], True)
    assert run(job, tmp_path, StandIn()).results().equals(undisturbed)
    assert (tmp_path / "damaged" / f"{victim.name}.damaged").exists()


def test_an_outage_stops_the_run_cleanly_and_it_resumes(job, undisturbed, tmp_path, monkeypatch):
    append, calls = AttemptLog.append, []

    def failing(log, frame):
        calls.append(frame)
        if len(calls) > 1:
            raise OSError("the store is down")
        append(log, frame)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="the store is down"):
        patch.setattr(AttemptLog, "append", failing)
        run(job, tmp_path, StandIn(), runtime={"commit_seconds": 0.001, "store_retry_seconds": 2})
    assert len(calls) > 3
    assert run(job, tmp_path, StandIn()).results().equals(undisturbed)


@pytest.mark.lengthy
def test_every_command_works_on_s3(cli, job, undisturbed, tmp_path, monkeypatch):
    import boto3

    port = free_port()
    settings = {
        "ACCESS_KEY_ID": "a",
        "SECRET_ACCESS_KEY": "b",
        "REGION": "us-east-1",
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with family_of_processes() as family:
        family.start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port)
        wait_for(listening)
        store = boto3.client("s3", region_name="us-east-1")
        store.create_bucket(Bucket="runs")
        run(job, "s3://runs/a", StandIn(), budget=100)
        assert run(job, "s3://runs/a", StandIn()).status()["pending"] == 0
        assert json.loads(cli("status", "s3://runs/a/", "--json").out)["pairs"] == 30
        cli("export", "s3://runs/a", "--to", tmp_path / "a.parquet")
        assert pl.read_parquet(tmp_path / "a.parquet")["base_loss"].equals(undisturbed["base_loss"])
        assert cli("export", "s3://runs/a", "--to", "s3://runs/a.jsonl").code == 0
        assert store.get_object(Bucket="runs", Key="a.jsonl")["Body"].read().count(b"\n") == 30
        cli("export", "s3://runs/a", "--published", "--to", tmp_path / "a.csv")
        assert cli("import", tmp_path / "a.csv", "--out", "s3://runs/b").code == 0
        assert cli("report", "s3://runs/a").code == 0
        assert store.head_object(Bucket="runs", Key="a/report/index.html")["ContentLength"] > 10_000
        # The stand-in's witnesses are none for the real model, but for a lucky few.
        model, witnesses = models.tiny_model(), open_run("s3://runs/a").results().drop_nulls("k")
        rows = witnesses["prompt_ids", "x0_ids", "y_ids"].rows()
        missed = sum(not models.generates(model, prompt + x0, y) for prompt, x0, y in rows)
        assert cli("verify", "s3://runs/a").out.startswith(
            f"{missed} of {len(rows)} witnesses miss"
        )
        assert missed > 20
        assert (
            "keeps its own data"
            in cli("export", "s3://runs/a", "--to", "s3://runs/a/pairs.parquet").err
        )
        with sweeping(StandIn()) as again:
            repeated = again("s3://runs/a", "s3://runs/c")
        assert repeated.results().equals(open_run("s3://runs/a").results())
        assert cli("run", "--model", job["model"], "--out", "s3://absent/a").code == 2
        assert cli("status", "s3://runs/none").code == 2
