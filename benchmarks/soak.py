"""A long run on a stand-in engine, with replicas killed at random: does anything keep growing?"""

import argparse
import logging
import random
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from actors.executor import RayExecutor
from benchmarks.common import GPT2, print_row
from benchmarks.stand_in import TEN_ATTEMPTS, StandIn, write_random_pairs
from sweeper import open_run
from sweeper.core.errors import Stopped
from sweeper.experiments.base import run_experiment
from sweeper.experiments.sweep import SweepExperiment
from sweeper.planning.request import make_request


def _children() -> dict[psutil.Process, bool]:
    """With whether each is a worker. The others make up the head."""
    is_worker = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            is_worker[process] = " ".join(process.cmdline()).startswith("ray::")
    return is_worker


def _megabytes() -> list[float]:
    head = 0
    for process, is_worker in _children().items():
        with suppress(psutil.Error):
            head += 0 if is_worker else process.memory_info().rss
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    logged = sum(path.stat().st_size for path in logs.rglob("*") if path.is_file())
    return [size / 1e6 for size in (psutil.Process().memory_info().rss, head, logged)]


def _disturb(minutes: float, kill_seconds: float, stop: threading.Event) -> None:
    rng, kills, samples = random.Random(0), 0, 6
    try:
        while not any(_children().values()):
            time.sleep(1)
        started = time.monotonic()
        for sample in range(1, samples + 1):
            while time.monotonic() < started + 60 * minutes * sample / samples:
                time.sleep(rng.uniform(0, 2 * kill_seconds))
                with suppress(psutil.Error, IndexError):
                    replicas = [
                        child for child in _children() if "Replica" in " ".join(child.cmdline())
                    ]
                    rng.choice(replicas).kill()
                    kills += 1
            print_row(f"{(time.monotonic() - started) / 60:.0f}", _megabytes(), kills)
    finally:
        stop.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kill-seconds", type=float, default=15, help="between kills, on average")
    options = parser.parse_args()
    logging.getLogger("actors").setLevel(logging.ERROR)
    print_row("minutes", (), "driver, MB", "head, MB", "Ray's logs, MB", "kills")
    print("|" + " --- |" * 5)
    engine = StandIn(**TEN_ATTEMPTS, tokens_per_second=5000)
    with tempfile.TemporaryDirectory() as scratch, RayExecutor(engine) as executor:
        pairs, out = write_random_pairs(Path(scratch), 100_000), Path(scratch) / "run"
        times = (options.minutes, options.kill_seconds)
        threading.Thread(target=_disturb, args=(*times, executor.stop), daemon=True).start()
        with suppress(Stopped):
            job = {"model": GPT2, "pairs": pairs, "out": out, "replicas": 2}
            run_experiment(SweepExperiment(make_request(job, {})), executor)
        status = (run := open_run(out)).status()
        done = status["pairs"] - status["pending"]
        print(f"\n{done:,} pairs, {run.attempts().height:,} attempts, {status['failed']} failed.")


if __name__ == "__main__":
    main()
