"""One driver on very many pairs, with a stand-in engine on real Ray replicas."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common import GPT2
from benchmarks.stand_in import StandIn, write_random_pairs

# What a 7B replica is taken to do: half of 600 TFLOP/s, at 13 GFLOP a model token.
REPLICA_TOKENS_PER_SECOND = 23_000


def drive(pairs: Path, out: Path, simulated: int) -> None:
    """Runs in a process of its own, so that its memory and processor time are the driver's."""
    started = time.monotonic()
    from actors.driver import RayDriver
    from actors.executor import RayExecutor
    from sweeper.execution.stage import Stage
    from sweeper.experiments.base import run_experiment
    from sweeper.experiments.sweep import SweepExperiment
    from sweeper.planning.request import make_request

    figures: dict[str, float] = {}

    class TimedDriver(RayDriver):
        def step(self) -> None:
            super().step()
            if "start_seconds" not in figures and len(self.pool.ready) >= max(1, simulated):
                figures.update(start_seconds=time.monotonic() - started, cpu=-time.process_time())
                figures["tokens"] = -self.model_tokens

    class TimedExecutor(RayExecutor):
        @contextmanager
        def _start_driver(self, stage: Stage) -> Iterator[RayDriver]:
            with super()._start_driver(stage) as untimed:
                yield (driver := TimedDriver(stage, untimed.pool, self.stop))
            figures["cpu"] += time.process_time()
            figures["tokens"] += driver.model_tokens
            figures["loop_seconds"] = time.monotonic() - started - figures["start_seconds"]

    # The simulated replicas sleep as a GPU would work. The others only keep out of the driver's way.
    engine = StandIn(free=0.4, steering=0.45, spread=1000, batch_tokens=16384)
    if simulated:
        engine = StandIn(
            steering=0.01, spread=3, tokens_per_second=REPLICA_TOKENS_PER_SECOND, batch_tokens=8192
        )
    job = {"model": GPT2, "pairs": pairs, "out": out, "replicas": max(2, simulated)}
    with TimedExecutor(engine) as executor:
        run_experiment(SweepExperiment(make_request(job, {})), executor)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(json.dumps({**figures, "seconds": time.monotonic() - started, "peak": peak / 1e9}))


def measure(count: int, simulated: int = 0) -> dict[str, float]:
    from sweeper import open_run

    def command(*arguments: object) -> tuple[float, str]:
        started = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", *map(str, arguments)],
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        return time.monotonic() - started, done.stdout

    with tempfile.TemporaryDirectory() as scratch:
        pairs, out = write_random_pairs(Path(scratch), count), Path(scratch) / "run"
        driver = ("benchmarks.scale", "--drive", pairs, out, "--simulate", simulated)
        figures: dict[str, float] = json.loads(command(*driver)[1])
        figures["attempts"] = open_run(out).attempts().height
        if not simulated:
            # Lose the last part, so that resuming has to read the whole log and then find work.
            max((out / "attempts").glob("*.parquet")).unlink()
            figures["status_seconds"] = command("jobs", "status", out, "--json")[0]
            resumed = json.loads(command(*driver)[1])
            figures["resume_seconds"] = resumed["start_seconds"]
            figures["peak"] = max(figures["peak"], resumed["peak"])
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--simulate", type=int, default=4, help="7B replicas; 0 for none")
    parser.add_argument("--drive", type=Path, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        drive(options.drive[0], options.drive[1], options.simulate)
        return
    print("| pairs | attempts | attempts a second | µs a pair | peak GB | resume, s | status, s |")
    print("|" + " --- |" * 7)
    for count in options.pairs:
        f = measure(count)
        print(
            f"| {count:,} | {f['attempts']:,} | {f['attempts'] / f['loop_seconds']:,.0f} "
            f"| {f['seconds'] / count * 1e6:,.0f} | {f['peak']:.2f} | {f['resume_seconds']:.1f} "
            f"| {f['status_seconds']:.1f} |",
            flush=True,
        )
    if replicas := options.simulate:
        f = measure(500 * replicas, replicas)
        pace, full = f["tokens"] / f["loop_seconds"], f["tokens"] / f["cpu"]
        print(
            f"\n{replicas} simulated 7B replicas ran at {pace / replicas / REPLICA_TOKENS_PER_SECOND:.0%} of "
            f"their rate, with {f['tokens'] / f['attempts']:,.0f} tokens an attempt, and took "
            f"{f['cpu'] / f['loop_seconds']:.1%} of a core in the driver. A whole core would feed "
            f"{full / REPLICA_TOKENS_PER_SECOND:.0f}."
        )


if __name__ == "__main__":
    main()
