"""Real vLLM inside Ray actors. engines/test_contract.py holds it to the same suite as torch."""

import logging
import re
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import torch

from actors import cluster
from sweeper import Job, open_run
from sweeper.core.engine import OutOfMemory
from sweeper.engines import racing
from sweeper.engines.torch_engine import TorchEngine
from sweeper.planning.resolved_job import resolve_job
from tests.integration.engines.support import loader, mixed_batch
from tests.support import models
from tests.support.helpers import SWEEPER, stored_attempts, wait_for, write_pairs

pytestmark = pytest.mark.vllm
pytest.importorskip("vllm", reason="vLLM is not installed: make vllm-env test-vllm")


def losses_of(engine):
    return np.concatenate([scores.loss for scores in engine.score(mixed_batch())])


class Scorer:
    def losses(self, loader):
        engine, _ = loader()
        workers = engine._llm.llm_engine.vllm_config.parallel_config.world_size
        losses = losses_of(engine)
        engine.close()
        return losses, workers


def test_a_tensor_parallel_replica_agrees_with_a_single_one(tmp_path):
    resolved = resolve_job(Job(model=models.save_tiny(tmp_path, "falcon-40b"), engine="vllm"))
    with cluster.private(cpus=2, gpus=0):
        actors = [ray.remote(Scorer).options(num_cpus=1).remote() for _ in range(2)]
        calls = [
            actor.losses.remote(resolved.make_loader(50, group))
            for group, actor in enumerate(actors, 1)
        ]
        (single, first_ranks), (parallel, two) = ray.get(calls)
    expected = losses_of(TorchEngine(models.tiny_model("falcon-40b")))
    assert (first_ranks, two) == (1, 2)
    assert parallel == pytest.approx(single, abs=1e-3)
    assert single == pytest.approx(expected, abs=1e-3)


def test_auto_scores_with_the_faster_of_the_two_and_vllm_survives_running_out_of_memory(
    tmp_path, monkeypatch, caplog
):
    vllm, _ = loader(models.save_tiny(tmp_path, "llama"), "vllm")()
    expected = losses_of(TorchEngine(models.tiny_model("llama")))
    runner = vllm._llm.llm_engine.model_executor.driver_worker.model_runner

    def out_of_memory(*_):
        hook.remove()
        raise torch.OutOfMemoryError("planted")

    hook = runner.get_model().model.layers[-1].register_forward_pre_hook(out_of_memory)
    with pytest.raises(OutOfMemory):
        vllm.score(mixed_batch())
    assert losses_of(vllm) == pytest.approx(expected, abs=1e-3)

    monkeypatch.setattr(logging.getLogger("sweeper"), "propagate", True)
    caplog.set_level(logging.INFO, "sweeper")
    for winner, seconds in (("vllm", [0, 1, 0, 2]), ("torch", [0, 2, 0, 1])):
        monkeypatch.setattr(racing, "time", SimpleNamespace(perf_counter=cycle(seconds).__next__))
        engine = racing.RacingEngine(vllm)
        for _ in range(racing.ROUNDS + 1):
            assert losses_of(engine) == pytest.approx(expected, abs=1e-3)
        assert engine.name == winner
        assert re.search(f"with {winner}: vLLM did [0-9,]+ tokens/s, and torch [0-9]", caplog.text)
    engine.close()


def test_a_sweep_of_gpt2_has_witnesses_that_replay(tmp_path, family):
    settings = [
        "--set",
        "pairs={states: 3, lengths: [8], target_lengths: [1, 2]}",
        "--budget",
        2500,
    ]
    done = family.run(*SWEEPER, "run", "--engine", "vllm", "--out", tmp_path, *settings)
    assert done.returncode == 0, done.stderr
    assert "Engine: vllm" in done.stderr
    models.assert_witnesses_hold(models.load(models.GPT2), open_run(tmp_path).results())


def test_workers_end_with_a_killed_replica_and_the_papers_searches_go_on(tmp_path, family):
    model, out = models.save_tiny(tmp_path / "model", "llama"), tmp_path / "run"
    ladder = "[{method: greedy, k: 1}, {method: gcg, k: 4, params: {steps: 3, batch: 32}}]"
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
