"""A run folder on S3, against a mock on loopback."""

import json
import socket
import sys

import boto3
import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper import open_run
from tests.support import models
from tests.support.helpers import family_of_processes, free_port, wait_for, write_pairs
from tests.support.sweeps import sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture
def run():
    with sweeping(StandIn()) as run:
        yield run


def test_every_command_works_on_s3(run, cli, tiny, tmp_path, monkeypatch):
    job = {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 30), "budget": 2000}
    undisturbed = run(job, tmp_path / "calm").results()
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
        run(job, "s3://runs/a", budget=100)
        assert run(job, "s3://runs/a").status()["pending"] == 0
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
        repeated = run("s3://runs/a", "s3://runs/c")
        assert repeated.results().equals(open_run("s3://runs/a").results())
        assert cli("run", "--model", job["model"], "--out", "s3://absent/a").code == 2
        assert cli("status", "s3://runs/none").code == 2
