"""Long runs whose replicas and drivers are killed at random."""

import random
import re
import subprocess
import time
from contextlib import suppress

import psutil

from sweeper import open_run
from tests.e2e.test_benchmarks import run_benchmark
from tests.integration.test_benchmarks import parse_table
from tests.support.helpers import stored_attempts, wait_for, write_pairs
from tests.support.ray_heads import drive, start_head


def test_fifty_random_kills_change_nothing(tiny, tmp_path, family):
    address = start_head(family, tmp_path / "home", "--num-cpus=4", "--include-dashboard=false")
    job = {
        "model": tiny,
        "pairs": write_pairs(tmp_path / "p.jsonl", 500),
        "address": address,
        "budget": 2000,
    }
    calm, wild = tmp_path / "calm", tmp_path / "wild"
    assert drive(family, job | {"out": str(calm), "replicas": 1}, 0).wait() == 0

    job |= {"out": str(wild), "replicas": 4, "runtime": {"commit_seconds": 0.1}}
    rng, killed = random.Random(0), set()

    def working():
        assert driver.poll() is None, "the run ended before the kills did"
        return [p for p in family.alive("ray::Replica.step") if p not in killed]

    driver = drive(family, job, 250, stderr=subprocess.DEVNULL)
    driver_kills = rng.sample(range(5, 50), 4)
    for kill in range(50):
        time.sleep(rng.uniform(0, 0.3))
        replicas = wait_for(working)
        if kill in driver_kills:
            wait_for(lambda: stored_attempts(wild))  # or the kills could all come before any work
            driver.kill()
            driver.wait()
            killed.update(family.alive("ray::Replica"))
            driver = drive(family, job, 250, stderr=subprocess.DEVNULL)
        else:
            killed.add(victim := rng.choice(replicas))
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    driver.terminate()
    driver.wait()
    assert stored_attempts(wild) > 0
    assert drive(family, job, 0).wait() == 0
    assert open_run(wild).results().equals(open_run(calm).results())


def test_the_soak_kills_replicas_and_ends_on_time(family):
    printed = run_benchmark(family, "scale", "soak", "--minutes", 0.5, "--kill-seconds", 5)
    assert int(list(parse_table(printed).values())[-1]["kills"]) > 0
    assert re.search(r"pairs, [\d,]+ attempts, 0 failed", printed)


def test_the_memory_benchmark_finishes_a_run_of_mostly_copied_attempts(family, tmp_path):
    printed = run_benchmark(family, "scale", "memory", "--pairs", 6000, "--keep", tmp_path / "run")
    assert {"starting", "status", "export --attempts", "report"} < set(parse_table(printed))
    status = open_run(tmp_path / "run").status()
    assert (status["pairs"], status["pending"], status["failed"]) == (6000, 0, 0)
