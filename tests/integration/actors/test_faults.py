"""Scheduling under faults: real Ray, with an exact stand-in for the model."""

import json
import shutil

import pytest

from actors.pool import Pool
from benchmarks.stand_in import StandIn
from sweeper import InputError, RunError, open_run
from tests.support import faulty_engines
from tests.support.helpers import thorough, write_pairs
from tests.support.sweeps import sweep_on_ray

pytestmark = pytest.mark.usefixtures("shared_ray")


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    pairs = write_pairs(tmp_path_factory.mktemp("pairs") / "p.jsonl", 30)
    return {"model": tiny, "pairs": pairs, "budget": 2000, "replicas": 2}


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory, shared_ray):
    return run(job, tmp_path_factory.mktemp("calm"), StandIn(), replicas=1).results()


def run(job, out, loader, **changes):
    return sweep_on_ray({**job, "out": out, **changes}, loader)


def poisoned(undisturbed, tmp_path, harm):
    (tmp_path / "switch").touch()
    return faulty_engines.Poisoned(
        state=tuple(undisturbed["x0_ids"][7]), harm=harm, switch=str(tmp_path / "switch")
    )


@pytest.mark.parametrize(
    ("harm", "error"), [("exit", "killed its replica"), *thorough(("raise", "device-side assert"))]
)
def test_a_pair_that_kills_replicas_fails_alone_and_can_be_retried(
    job, undisturbed, tmp_path, harm, error
):
    engine = poisoned(undisturbed, tmp_path, harm)
    results = run(job, tmp_path / "run", engine).results()
    assert results["status"][7] == "failed"
    assert error in results["error"][7]
    traceback = open_run(tmp_path / "run").status()["failures"][0]["traceback"]
    assert ("faulty_engines.py" if harm == "raise" else "its last words") in traceback
    assert results.remove(row=7).equals(undisturbed.remove(row=7))
    (tmp_path / "switch").unlink()
    assert run(job, tmp_path / "run", engine).status()["failures"][0]["row"] == 7
    assert run(job, tmp_path / "run", engine, retry_failed=True).results().equals(undisturbed)


@pytest.mark.thorough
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
        *thorough((faulty_engines.crashes_on_loading, "")),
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


def test_a_request_that_no_node_meets_is_reported_and_ends(ray_cli, job, tmp_path):
    flags = ["--model", job["model"], "--pairs", job["pairs"], "--out", tmp_path, "--gpus", 8]
    done = ray_cli("run", *flags, "--set", "runtime.replica_wait_seconds=2")
    assert done.code == 1
    assert "waiting for a node with 1 CPU(s) and 8 GPU(s); giving up in" in done.err
    assert "No node offered" in done.err
