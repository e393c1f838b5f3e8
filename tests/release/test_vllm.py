"""Whole runs on real vLLM. integration/engines/test_vllm.py tests the engine by itself."""

import pytest

from sweeper import open_run
from tests.support import models
from tests.support.helpers import SWEEPER, stored_attempts, wait_for, write_pairs

pytestmark = pytest.mark.vllm
pytest.importorskip("vllm", reason="vLLM is not installed: make test-release")


@pytest.mark.parametrize(("model", "ranks"), [(models.GPT2, 2), (models.SMOL, 1)])
def test_a_sweep_of_a_real_model_on_one_copy_has_witnesses_that_hold(
    model, ranks, tmp_path, family
):
    ladder = (
        "[{method: gcg, k: 4, params: {steps: 3, batch: 64}}, {method: refine, k: 6, budget: 900}]"
    )
    done = family.run(
        *(
            *SWEEPER,
            "run",
            "--model",
            model,
            "--engine",
            "vllm",
            "--gpus",
            ranks,
            "--out",
            tmp_path,
        ),
        *("--set", "pairs={states: 3, lengths: [8], target_lengths: [1, 2]}"),
        *("--set", f"ladder={ladder}"),
    )
    assert done.returncode == 0, done.stderr
    assert "Engine: vllm" in done.stderr
    assert "second copy" not in done.stderr
    results = open_run(tmp_path).results()
    assert results["k"].max() > 0
    models.assert_witnesses_hold(models.load(model), results)


def test_vllm_writes_the_reasoning_of_a_run_that_has_a_token_bank(tmp_path, family):
    model, out = models.save_tiny(tmp_path / "model", "llama"), tmp_path / "run"
    done = family.run(
        *(*SWEEPER, "run", "--model", model, "--pairs", write_pairs(tmp_path / "p.jsonl", 3)),
        *("--engine", "vllm", "--gpus", 2, "--budget", 100_000, "--out", out),
        *("--set", "goal.reasoning.tokens=3", "--set", "max_k=2", "--set", "audit=0"),
    )
    assert done.returncode == 0, done.stderr
    run, plain = open_run(out), models.load(model)
    assert set(run.attempts()["engine"]) == {"vllm"}
    assert "surrogate" in run.attempts()["method"]
    assert run.results()["k"].max() > 0
    for ids, reasoning, y in (
        run.results().drop_nulls("k")["input_ids", "reasoning_ids", "y_ids"].rows()
    ):
        assert models.generates(plain, ids, reasoning + y)


def test_workers_end_with_a_killed_replica_and_the_papers_searches_go_on(tmp_path, family):
    model, out = models.save_tiny(tmp_path / "model", "llama"), tmp_path / "run"
    ladder = "[{method: greedy, k: 1}, {method: gcg, k: 4, params: {steps: 3, batch: 64}}]"
    driver = family.start(
        *SWEEPER,
        *("run", "--model", model, "--pairs", write_pairs(tmp_path / "p.jsonl", 12), "--out", out),
        *("--engine", "vllm", "--gpus", 2, "--forbid-target", "--set", f"ladder={ladder}"),
        *("--set", "runtime.commit_seconds=0.1"),
    )
    wait_for(lambda: stored_attempts(out), seconds=300)
    (replica,) = family.alive("ray::Replica")
    workers = replica.children(recursive=True)
    assert len(workers) >= 2
    replica.kill()
    wait_for(lambda: not set(workers) & set(family.alive()), seconds=30)
    assert driver.wait() == 0
    wait_for(lambda: not family.alive(), seconds=10)
    models.assert_witnesses_hold(models.load(model), open_run(out).results())
