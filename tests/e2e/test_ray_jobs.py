"""A job that is submitted to a real head on loopback."""

import json
import urllib.request
from contextlib import suppress

from sweeper import open_run
from tests.support.helpers import free_port, stored_attempts, wait_for, write_pairs
from tests.support.ray_heads import RAY, start_head, status_of

DAWDLING = """
import os, time
from sweeper.search import Score

def search(context, switch):
    while os.path.exists(switch):
        time.sleep(0.02)
        yield Score([context.allowed[:1]])
"""
"""Keeps a run going for minutes while a file exists. Its status is written only every few seconds."""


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
    (work / "dawdling.py").write_text(DAWDLING)
    (switch := tmp_path / "switch").touch()
    rung = {"method": "dawdling:search", "k": 1, "params": {"switch": str(switch)}}
    job = {"model": tiny, "pairs": "p.jsonl", "budget": 1000, "ladder": [rung]}
    # With commits this rare, only the stop itself can have stored anything.
    (work / "job.yaml").write_text(json.dumps(job | {"runtime": {"commit_seconds": 999}}))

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
    replica.suspend()  # a stop must not wait for it

    def exported():
        token = {"Authorization": f"Bearer {family.environment['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"http://127.0.0.1:{metrics}", headers=token)
        with suppress(OSError), urllib.request.urlopen(request) as page:
            return b"ray_sweeper_tokens_per_second" in page.read()

    wait_for(exported)
    assert stored_attempts(out) == 0
    assert family.run(*RAY, "job", "stop", "first").returncode == 0
    stopped = open_run(out)
    assert stopped.attempts().height > 0
    assert (stopped.status()["running"], stopped.status()["pending"] > 0) == (False, True)

    switch.unlink()
    done = submit("second", out)
    assert done.returncode == 0, done.stdout
    assert "120/120 pairs" in done.stdout
    assert "\r" not in done.stdout
    assert set(map(repr, stopped.attempts().rows())) < set(
        map(repr, open_run(out).attempts().rows())
    )
