"""Other searches on the same pairs. Each runs in a process of its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.reach_plot import Result

HERE = Path(__file__).parent.parent
TROPT_METHODS = ("MAC", "ARCA")


def in_checkout(checkout: Path, *arguments: object) -> str:
    """Runs another commit's `sweeper` with this environment's libraries."""
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, "-m", "jobs", *map(str, arguments)]
    return subprocess.check_output(command, cwd=checkout, env=environment, text=True)


def timed_sweep(checkout: Path, job: dict[str, Any], out: Path) -> float:
    """The seconds of the whole command. A run that is kept is not made again."""
    file, seconds = out.resolve().with_suffix(".yaml"), out.with_suffix(".seconds")
    if seconds.exists() and json.loads(file.read_text()) == job:
        return float(seconds.read_text())
    if out.exists():  # a resumed run would be timed wrongly
        raise SystemExit(f"{out} holds another job, or one that was cut short. Delete it.")
    file.write_text(json.dumps(job))
    started = time.monotonic()
    in_checkout(checkout, "run", file, "--out", out.resolve())
    seconds.write_text(str(time.monotonic() - started))
    return float(seconds.read_text())


@dataclass(frozen=True)
class Tropt:
    """TROPT's optimisers on some pairs. An answer that is kept is not computed again."""

    python: str
    model: str
    pairs: pl.DataFrame
    tokens: float
    """The mean that a pair may have."""
    folder: Path

    def run(self, method: str, width: int, k: int) -> Result:
        count = self.pairs.height
        request = {"method": method, "width": width, "k": k, "model": self.model}
        given = json.dumps({**request, "pairs": self.pairs.rows(), "tokens": self.tokens * count})
        kept = self.folder / f"tropt-{sha256(given.encode()).hexdigest()[:16]}.json"
        if not kept.exists():
            command = [self.python, str(Path(__file__).with_name("tropt_rival.py"))]
            printed = subprocess.check_output(command, input=given, text=True)
            kept.write_text(printed.splitlines()[-1])
        answer = json.loads(kept.read_text())
        spent, seconds = answer["tokens"] / count, answer["seconds"] / count
        return Result(method, f"k = {k}, width {width}", answer["k"], spent, seconds, only_k=k)
