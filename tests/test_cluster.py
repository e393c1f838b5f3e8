"""Real heads, real job submission and the real autoscaler, all on loopback."""

import json
import random
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import psutil
import pytest

from sweeper import InputError, open_run
from tests.support.helpers import free_port, stored_attempts, wait_for, write_pairs
from tests.support.ray_heads import RAY, start_autoscaling_head, start_head


def drive(family, job, tokens_per_second, **options):
    return family.start(
        sys.executable,
        "-m",
        "tests.support.faulty_engines",
        json.dumps(job),
        tokens_per_second,
        **options,
    )


def status_of(out):
    with suppress(InputError):
        return open_run(out).status()
    return {"replicas": 0, "replicas_lost": 0}


@pytest.mark.lengthy
def test_a_submitted_job_stops_and_resumes(tiny, tmp_path, family):
    dashboard, metrics, out = free_port(), free_port(), tmp_path / "run"
    start_head(
        family,
        tmp_path / "home",
        "--num-cpus=1",
        f"--dashboard-port={dashboard}",
        f"--metrics-export-port={metrics}",
    )
    family.environment["RAY_ADDRESS"] = f"http://127.0.0.1:{dashboard}"
    (work := tmp_path / "work").mkdir()
    write_pairs(work / "p.jsonl", 120)
    # With commits this rare, only the stop itself can have stored anything.
    (work / "job.yaml").write_text(
        f"{{model: {tiny}, pairs: p.jsonl, budget: 1000, runtime: {{commit_seconds: 999}}}}"
    )

    def submit(name, out, *options):
        command = ["sweeper", "run", "job.yaml", "--out", out]
        return family.run(
            *RAY,
            "job",
            "submit",
            "--submission-id",
            name,
            "--working-dir",
            work,
            *options,
            "--",
            *command,
        )

    assert "would be deleted with it" in submit("relative", "run").stdout
    assert submit("first", out, "--no-wait").returncode == 0
    wait_for(lambda: status_of(out).get("tokens_per_second"))
    (replica,) = family.alive("ray::Replica")
    replica.suspend()  # so that the run cannot finish meanwhile

    def exported():
        token = {"Authorization": f"Bearer {family.environment['RAY_AUTH_TOKEN']}"}
        request = urllib.request.RunRequest(f"http://127.0.0.1:{metrics}", headers=token)
        with suppress(OSError), urllib.request.urlopen(request) as page:
            return b"ray_sweeper_tokens_per_second" in page.read()

    wait_for(exported)
    assert stored_attempts(out) == 0
    assert family.run(*RAY, "job", "stop", "first").returncode == 0
    stopped = open_run(out)
    assert stopped.attempts().height > 0
    assert (stopped.status()["running"], stopped.status()["pending"] > 0) == (False, True)

    done = submit("second", out)
    assert done.returncode == 0, done.stdout
    assert "120/120 pairs" in done.stdout
    assert "\r" not in done.stdout
    assert set(map(repr, stopped.attempts().rows())) < set(
        map(repr, open_run(out).attempts().rows())
    )


@pytest.mark.slow
def test_nodes_come_from_zero_one_is_killed_and_all_go_again(tiny, tmp_path, family):
    address, out = start_autoscaling_head(family, tmp_path / "home"), tmp_path / "run"

    def nodes():
        return [p for p in family.alive("raylet/raylet") if ",GPU,2" in " ".join(p.cmdline())]

    assert not nodes()
    job = {
        "model": tiny,
        "pairs": write_pairs(tmp_path / "p.jsonl", 150),
        "out": str(out),
        "address": address,
    }
    driver = drive(
        family, job | {"replicas": 2, "gpus": 2, "budget": 2000}, 1000, stderr=subprocess.PIPE
    )
    wait_for(lambda: status_of(out)["replicas"] == 2 and stored_attempts(out))
    victim, survivor = nodes()
    held = [p for p in survivor.children(recursive=True) if "ray::Replica" in " ".join(p.cmdline())]
    held[0].suspend()  # so that work is left when the loss is noticed
    for process in [victim, *victim.children(recursive=True)]:
        process.kill()
    wait_for(lambda: status_of(out)["replicas_lost"] and status_of(out)["replicas"] == 2)
    with suppress(psutil.NoSuchProcess):  # Ray gives up on one that is suspended for long
        held[0].resume()
    assert "Lost a replica with its node" in driver.communicate()[1]
    assert driver.returncode == 0
    assert (status_of(out)["pending"], status_of(out)["failed"]) == (0, 0)
    wait_for(lambda: not nodes())


@pytest.mark.slow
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
