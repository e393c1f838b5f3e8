"""The driver's peak memory in a run of very many pairs, with about ten attempts each.

Searching them all would take hours even on a stand-in. So the first pairs are searched, their attempts
are copied to the others with new numbers and tokens, and `sweeper run` finishes the last ones.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

import actors.executor
from actors.executor import RayExecutor
from benchmarks.common import GPT2, print_row
from benchmarks.stand_in import TEN_ATTEMPTS, StandIn, write_random_pairs
from jobs import cli
from sweeper.execution.progress import Progress, ProgressListener
from sweeper.execution.stage import Stage
from sweeper.store.directory import RunDirectory
from sweeper.store.outcomes import read_outcomes

_SEARCHED = 500
_PAIRS_A_PART = 40_000  # about the largest that merging makes


class StoppingExecutor(RayExecutor):
    """Runs a stand-in, and stops a stage once it has finished `_SEARCHED` more pairs."""

    def __init__(self) -> None:
        super().__init__(StandIn(**TEN_ATTEMPTS))

    def run(self, stage: Stage, *listeners: ProgressListener) -> None:
        left_at_first = stage.remaining

        def stop_in_time(_: Progress) -> None:
            if left_at_first - stage.remaining > _SEARCHED:
                self.stop.set()

        super().run(stage, *listeners, stop_in_time)


def command(words: list[str]) -> None:
    """Run a command and print its peak memory. It takes over this process."""
    vars(actors.executor)["RayExecutor"], sys.argv = StoppingExecutor, ["sweeper", *words]
    with suppress(SystemExit):
        cli.main()
    # getrusage would give the parent's peak, if that is the higher.
    print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024)


def fill(out: Path, left: int) -> int:
    """Gives finished pairs' attempts to all that have none, but for the last `left`."""
    rng = np.random.default_rng(0)
    with RunDirectory(str(out), "sweep").open_for_writing(0, threading.Event()) as writer:
        snapshot, log = writer.open_log()
        rows, known = snapshot.frame().drop("level"), read_outcomes(snapshot)
        models = known.filter(pl.col("status") != "pending")["order"]
        untried = known.filter(model_tokens=0)["order"][: -left or None]
        count = rows.height
        for orders in untried.to_frame("new").iter_slices(_PAIRS_A_PART):
            copies = orders.with_columns(
                order=models.sample(len(orders), with_replacement=True, seed=0)
            )
            part = copies.join(rows, on="order").sort("attempt", "new")
            noise, ends = (
                rng.random(part.height),
                part["prompt_ids"].list.len().fill_null(0).cum_sum(),
            )
            tokens = np.split(
                rng.integers(50257, size=ends[-1], dtype=np.int32), ends.to_numpy()[:-1]
            )
            part = part.with_columns(
                pl.col("loss", "margin") * noise,
                order="new",
                pair_id=writer.run.pair_ids.gather(part["new"]),
                prompt_ids=pl.Series(
                    [ids.tolist() for ids in tokens], dtype=part.schema["prompt_ids"]
                ),
            )
            log.append(part.drop("new"))
            count += part.height
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="where the run stays")
    parser.add_argument("--command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.command:
        return command(options.command)

    def measure(name: str, *words: object) -> None:
        child = [sys.executable, "-m", "benchmarks.memory", "--command", *map(str, words)]
        peak = int(subprocess.check_output(child, text=True).split()[-1])
        print_row(name, [peak / 1e9], form=".2f")

    print_row("", (), "peak GB")
    print("|" + " --- |" * 2)
    with tempfile.TemporaryDirectory() as scratch:
        pairs = write_random_pairs(Path(scratch), options.pairs)
        out = options.keep or Path(scratch) / "run"
        job = ("run", "--model", GPT2, "--pairs", pairs, "--out", out)
        measure("starting", *job)
        fill(out, left=options.pairs // 2)
        measure("resuming half way, from the folder", "run", out)
        attempts = fill(out, left=100)
        measure("resuming with the same command, and finishing", *job)
        measure("status", "status", out)
        for name in ("results.parquet", "results.csv"):
            measure(f"export to {name}", "export", out, "--to", Path(scratch) / name)
        measure("export --attempts", "export", out, "--attempts", "--to", f"{scratch}/all.parquet")
        measure("report", "report", out, "--out", Path(scratch) / "report")
        print(f"\n{attempts:,} attempts.")


if __name__ == "__main__":
    main()
