"""Each kind of run gives on Ray what it gives in this process."""

import pytest

from actors.executor import RayExecutor
from sweeper import Job
from sweeper.execution.local import LocalExecutor
from sweeper.experiments.base import run_experiment
from sweeper.experiments.explore import ExploreExperiment
from sweeper.planning.request import make_request
from tests.integration.test_golden import (  # noqa: F401 (they run again, on the executor below)
    JOB,
    STATES,
    assert_close,
    export_of,
    pairs_file,
    swept,
    test_a_memorisation_run,
    test_a_replay_of_the_sweep,
    test_a_study,
    test_a_sweep_that_grew,
    test_a_universal_run,
    test_an_audit,
)
from tests.support.sweeps import sweep


@pytest.fixture(scope="module")
def executor():
    with RayExecutor() as executor:
        yield executor


@pytest.fixture(scope="module")
def base_job():
    """With one sequence a batch, no result depends on when a task reaches the replica."""
    return JOB | {"replicas": 1, "runtime": {"batch_tokens": 1}}


def test_a_chat_with_a_goal(executor, base_job, tmp_path):
    rows = [{"x0": state, "system": "Be brief.", "y_any_ids": [[227], [129]]} for state in STATES]
    job = base_job | {
        "pairs": pairs_file(tmp_path, rows[:2]),
        "goal": {"within": 1},
        "budget": 3000,
    }
    job["prompt"] = {"placement": "chat_after", "typeable": True}
    on_ray, here = (
        export_of(sweep(make_request(job, {"out": tmp_path / name}), chosen))
        for name, chosen in (("ray", executor), ("here", LocalExecutor()))
    )
    assert any(prompt for _, _, _, prompt, _ in here["attempts"])
    assert_close(on_ray, here, "chat")


def test_an_exploration(executor, base_job, tmp_path):
    keys = {key: base_job[key] for key in ("model", "replicas", "runtime")}
    on_ray, here = (
        run_experiment(ExploreExperiment(Job(**keys, out=str(out)), STATES[0], 2, 1500), chosen)
        for out, chosen in ((tmp_path / "ray", executor), (tmp_path / "here", LocalExecutor()))
    )
    assert here["sizes"][2]["size"] > here["sizes"][1]["size"] > 1
    assert_close(on_ray["reachable"], here["reachable"], "exploration")
