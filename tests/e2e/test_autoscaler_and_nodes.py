"""Nodes that are drained, short of memory, idle, not to be had, or left without a head."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from ruamel.yaml import YAML

from actors.autoscaler import LEAST_GPUS
from sweeper import open_run
from tests.support.helpers import ROOT, free_port, stored_attempts, wait_for, write_pairs
from tests.support.ray_heads import RAY, drive, start_autoscaling_head, start_head, status_of


@pytest.fixture
def job(tiny, tmp_path):
    pairs = write_pairs(tmp_path / "p.jsonl", 60)
    return {"model": tiny, "pairs": pairs, "out": str(tmp_path / "run"), "budget": 2000}


def drive_with(family, job, engine):
    code = "import sys, json; from tests.support import faulty_engines, sweeps; "
    code += f"sweeps.sweep_on_ray(json.loads(sys.argv[1]), faulty_engines.{engine})"
    return family.start(sys.executable, "-c", code, json.dumps(job), stderr=subprocess.PIPE)


def test_a_node_that_is_kept_for_groups_takes_no_smaller_replica(job, tmp_path, family):
    options = ("--num-cpus=1", "--num-gpus=2", f"--labels={LEAST_GPUS}=2")
    job["address"] = start_head(family, tmp_path / "home", *options, "--include-dashboard=false")
    small = job | {"gpus": 1, "runtime": {"replica_wait_seconds": 8}}
    assert "No node offered" in drive(family, small, 0, stderr=subprocess.PIPE).communicate()[1]
    assert drive(family, job | {"gpus": 2}, 0).wait() == 0


def test_a_drained_node_costs_no_pair(job, tmp_path, family):
    address = start_autoscaling_head(family, tmp_path / "home")
    driver = drive(family, job | {"address": address, "gpus": 2}, 1000, stderr=subprocess.PIPE)
    wait_for(lambda: stored_attempts(job["out"]))
    (replica,) = family.alive("ray::Replica")
    drained = replica.parent()
    replica.suspend()  # so that work is left
    (node,) = (word[10:] for word in drained.cmdline() if word.startswith("--node_id="))
    why = ("--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot")
    done = family.run(*RAY, "drain-node", f"--address={address}", f"--node-id={node}", *why)
    assert done.returncode == 0, done.stderr
    drained.terminate()
    assert "Lost a replica with its node" in driver.communicate()[1]
    assert (driver.returncode, status_of(job["out"])["ended"]) == (0, "done")


def test_a_replica_that_trips_the_memory_monitor_is_replaced(job, tmp_path, family):
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    if psutil.virtual_memory().available < 10e9:
        pytest.skip("needs 10 GB of free memory")
    threshold = (get_used_memory() + 3.5e9) / get_system_memory()
    limits = {"RAY_memory_usage_threshold": str(threshold), "RAY_min_memory_free_bytes": "-1"}
    options = ("--num-cpus=1", "--include-dashboard=false")
    address = start_head(family, tmp_path / "home", *options, environment=limits)
    (switch := tmp_path / "switch").touch()
    state = tuple(json.loads((tmp_path / "p.jsonl").read_text().split("\n")[7])["x0_ids"])
    engine = f"Poisoned(state={state}, harm='hoard', switch={str(switch)!r})"
    driver = drive_with(family, job | {"address": address}, engine)
    assert "memory monitor killed it" in driver.communicate()[1]
    assert (driver.returncode, status_of(job["out"])["ended"]) == (0, "done")


def test_a_node_scales_down_while_the_run_goes_on(job, tmp_path, family):
    address = start_autoscaling_head(family, tmp_path / "home")
    (tmp_path / "p.jsonl").write_text(
        "".join(json.dumps({"x0_ids": [1] * n, "y_ids": [2]}) + "\n" for n in (1, 2))
    )
    (switch := tmp_path / "switch").touch()
    job |= {"address": address, "replicas": 2, "gpus": 2, "runtime": {"idle_seconds": 0.5}}
    driver = drive_with(family, job, f"Lingering(state=(1,), switch={str(switch)!r})")

    def nodes():
        return sum(",GPU,2" in " ".join(p.cmdline()) for p in family.alive("raylet/raylet"))

    wait_for(lambda: nodes() == 2)
    wait_for(lambda: nodes() == 1)
    assert driver.poll() is None
    switch.unlink()
    assert "Lost a replica" not in driver.communicate()[1]
    assert open_run(job["out"]).status()["ended"] == "done"


def test_the_driver_gives_the_autoscalers_reason_for_waiting(job, tmp_path, family):
    address = start_autoscaling_head(
        family, tmp_path / "home", "tests.support.ray_heads.OutOfQuota"
    )
    job |= {"address": address, "gpus": 2, "runtime": {"replica_wait_seconds": 10}}
    said = drive(family, job, 0, stderr=subprocess.PIPE).communicate()[1]
    assert "MaxSpotInstanceCountExceeded" in said.partition("No node offered")[2]


def test_nodes_that_never_join_end_the_run_long_before_its_deadline(job, tmp_path, family):
    address = start_autoscaling_head(
        family, tmp_path / "home", "tests.support.ray_heads.NeverJoining"
    )
    job |= {"address": address, "gpus": 2, "replicas": 2, "runtime": {"replica_wait_seconds": 200}}
    said = drive(family, job, 0, stderr=subprocess.PIPE).communicate()[1]
    assert "were launched and never joined" in said


def test_a_worker_powers_off_once_its_head_is_gone(tmp_path, family):
    config = YAML(typ="safe").load((ROOT / "cluster.yaml").read_text())
    script = config["available_node_types"]["gpu-7b"]["node_config"]["UserData"]
    (stand_in := tmp_path / "poweroff").write_text(f'#!/bin/sh\ntouch "{tmp_path}/$NODE"\n')
    stand_in.chmod(0o755)
    address = start_head(family, tmp_path / "home", "--num-cpus=0", "--include-dashboard=false")
    family.environment["PATH"] = f"{tmp_path}:{family.environment['PATH']}"
    assert family.run("bash", "-c", "command -v poweroff").stdout.strip() == str(stand_in)
    for node, port in (("joined", address.partition(":")[2]), ("never-joined", free_port())):
        limits = (f"NODE={node}", f"HEAD_PORT={port}", "JOIN_SECONDS=3", "ALONE_SECONDS=3")
        assert family.run("env", *limits, "bash", "-c", script).returncode == 0
    wait_for((tmp_path / "never-joined").exists)
    time.sleep(2)
    assert not (tmp_path / "joined").exists()
    (server,) = family.alive("gcs_server --")
    server.kill()
    wait_for((tmp_path / "joined").exists)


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
