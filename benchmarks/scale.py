"""Measures the memory of very large and very long runs, with a stand-in for the model."""

import logging
import random
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import ray

import actors.executor
from actors.executor import RayExecutor
from benchmarks.common import GPT2, CommandLine, open_work_folder, print_header, print_row
from benchmarks.stand_in import TEN_ATTEMPTS, StandIn, write_random_pairs
from jobs import cli
from sweeper import open_run
from sweeper.core.errors import Stopped
from sweeper.execution.progress import Progress, ProgressListener
from sweeper.execution.stage import Stage
from sweeper.experiments.base import run_experiment
from sweeper.experiments.sweep import SweepExperiment
from sweeper.planning.request import make_request
from sweeper.store.directory import RunDirectory
from sweeper.store.outcomes import read_outcomes

_PAIRS_SEARCHED = 500  # by each command that is measured
_BUDGET = 40_000  # the stand-in then takes about ten attempts for a pair
_PAIRS_A_PART = 40_000  # about the largest part that merging makes
_SOAK_PAIRS = 100_000
_SOAK_SAMPLES = 6
# In KiB. getrusage would give the parent's peak, if that is the higher.
_PRINT_PEAK = """
from {start} as run
try:
    run()
finally:
    print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def measure_memory(*, pairs: int, keep: Path | None) -> None:
    """Measure each command's peak memory on very many pairs, with about ten attempts each.

    Searching them all would take hours even on a stand-in. So the first pairs are searched, their
    attempts are copied to the others with new numbers and tokens, and `sweeper run` finishes the
    last ones.
    """
    print_header("", "peak GB")
    with open_work_folder() as scratch:
        file, out = write_random_pairs(scratch, pairs), keep or scratch / "run"
        run = ("run", "--model", GPT2, "--pairs", file, "--budget", _BUDGET, "--out", out)
        _measure_command("starting", *run)
        copy_attempts(out, left_untried=pairs // 2)
        _measure_command("resuming half way, from the folder", "run", out)
        attempts = copy_attempts(out, left_untried=100)
        _measure_command("resuming with the same command, and finishing", *run)
        _measure_command("status", "status", out)
        for name in ("results.parquet", "results.csv"):
            _measure_command(f"export to {name}", "export", out, "--to", scratch / name)
        export_attempts = ("export", out, "--attempts", "--to", scratch / "attempts.parquet")
        _measure_command("export --attempts", *export_attempts)
        _measure_command("report", "report", out, "--out", scratch / "report")
    print(f"\n{attempts:,} attempts.")


def copy_attempts(out: Path, left_untried: int) -> int:
    """Give finished pairs' attempts to all but the last untried ones, and return the log's length."""
    rng = np.random.default_rng(0)
    with RunDirectory(str(out), "sweep").open_for_writing(0, threading.Event()) as writer:
        snapshot, log = writer.open_log()
        attempts, outcomes = snapshot.frame().drop("level"), read_outcomes(snapshot)
        finished = outcomes.filter(pl.col("status") != "pending")["order"]
        untried = outcomes.filter(model_tokens=0)["order"][: -left_untried or None]
        count = attempts.height
        for orders in untried.to_frame("new_order").iter_slices(_PAIRS_A_PART):
            originals = finished.sample(len(orders), with_replacement=True, seed=0)
            part = orders.with_columns(order=originals).join(attempts, on="order")
            part = part.sort("attempt", "new_order")
            # Exact copies would compress better than a real log does.
            noise = rng.random(part.height)
            ends = part["prompt_ids"].list.len().fill_null(0).cum_sum().to_numpy()
            prompts = np.split(rng.integers(50257, size=ends[-1], dtype=np.int32), ends[:-1])
            part = part.with_columns(
                pl.col("loss", "margin") * noise,
                order="new_order",
                pair_id=writer.run.pair_ids.gather(part["new_order"]),
                prompt_ids=pl.Series(
                    [ids.tolist() for ids in prompts], dtype=part.schema["prompt_ids"]
                ),
            )
            log.append(part.drop("new_order"))
            count += part.height
    return count


def _measure_command(name: str, *arguments: object) -> None:
    # Importing this module loads torch and Ray, which a command that only reads a run never does.
    start = (
        "benchmarks.scale import run_stand_in" if arguments[0] == "run" else "jobs.cli import main"
    )
    script = _PRINT_PEAK.format(start=start)
    printed = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)])
    print_row(name, f"{int(printed.split()[-1]) * 1024 / 1e9:.2f}")


def run_stand_in() -> None:
    """Run `sweeper` with this process's arguments, on a stand-in that stops early."""
    executor = StoppingExecutor()
    # No option of the command gives it a stand-in, and all of the command is to be measured.
    vars(actors.executor)["RayExecutor"] = lambda: executor
    try:
        cli.main()
    except SystemExit as ending:
        if ending.code and not executor.stop.is_set():
            raise


class StoppingExecutor(RayExecutor):
    """Runs a stand-in, and stops a stage once it has finished `_PAIRS_SEARCHED` more pairs."""

    def __init__(self) -> None:
        super().__init__(StandIn(**TEN_ATTEMPTS))

    def run(self, stage: Stage, *listeners: ProgressListener) -> None:
        remaining_at_start = stage.remaining

        def stop_in_time(_: Progress) -> None:
            if remaining_at_start - stage.remaining > _PAIRS_SEARCHED:
                self.stop.set()

        super().run(stage, *listeners, stop_in_time)


def soak(*, minutes: float, kill_seconds: float) -> None:
    """Run two replicas and kill them at random, to show whether anything keeps growing."""
    logging.getLogger("actors").setLevel(logging.ERROR)
    print_header("minutes", "driver, MB", "head, MB", "Ray's logs, MB", "kills")
    engine = StandIn(**TEN_ATTEMPTS, tokens_per_second=5000)
    with open_work_folder() as scratch, RayExecutor(engine) as executor:
        pairs, out = write_random_pairs(scratch, _SOAK_PAIRS), scratch / "run"
        arguments = (minutes, kill_seconds, executor.stop)
        threading.Thread(target=_kill_and_sample, args=arguments, daemon=True).start()
        with suppress(Stopped):
            job = {"model": GPT2, "pairs": pairs, "out": out, "replicas": 2, "budget": _BUDGET}
            run_experiment(SweepExperiment(make_request(job, {})), executor)
        status = (run := open_run(out)).status()
        done = status["pairs"] - status["pending"]
        print(f"\n{done:,} pairs, {run.attempts().height:,} attempts, {status['failed']} failed.")


def _kill_and_sample(minutes: float, kill_seconds: float, stop: threading.Event) -> None:
    """Kill replicas and print the sizes until the time is up, and then stop the run."""
    rng, kills = random.Random(0), 0
    try:
        while not any(map(_is_worker, _list_children().values())):
            time.sleep(1)
        started = time.monotonic()
        for sample in range(1, _SOAK_SAMPLES + 1):
            while time.monotonic() < started + 60 * minutes * sample / _SOAK_SAMPLES:
                time.sleep(rng.uniform(0, 2 * kill_seconds))
                replicas = [
                    child for child, title in _list_children().items() if "Replica" in title
                ]
                with suppress(psutil.Error, IndexError):
                    rng.choice(replicas).kill()
                    kills += 1
            megabytes = [f"{size / 1e6:.1f}" for size in _measure_sizes()]
            print_row(f"{(time.monotonic() - started) / 60:.0f}", *megabytes, kills)
    finally:
        stop.set()


def _measure_sizes() -> tuple[int, int, int]:
    """Return the bytes of the driver's memory, of the memory of Ray's head, and of Ray's logs."""
    head_bytes = 0
    for child, title in _list_children().items():
        with suppress(psutil.Error):
            head_bytes += 0 if _is_worker(title) else child.memory_info().rss
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    log_bytes = sum(path.stat().st_size for path in logs.rglob("*") if path.is_file())
    return psutil.Process().memory_info().rss, head_bytes, log_bytes


def _list_children() -> dict[psutil.Process, str]:
    """Return this process's descendants, each with its title."""
    titles = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            titles[child] = " ".join(child.cmdline())
    return titles


def _is_worker(title: str) -> bool:
    return title.startswith("ray::")


def main() -> None:
    commands = CommandLine(__doc__)

    memory = commands.add("memory", measure_memory)
    memory.add_argument("--pairs", type=int, default=1_000_000)
    memory.add_argument("--keep", type=Path, help="where the run stays")

    long_run = commands.add("soak", soak)
    long_run.add_argument("--minutes", type=float, default=30)
    long_run.add_argument("--kill-seconds", type=float, default=15, help="the mean between kills")

    commands.run()


if __name__ == "__main__":
    main()
