"""Other searches on the same pairs. Each runs in a process of its own."""

import json
import os
import subprocess
import sys
import time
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


def tropt(
    python: str, method: str, width: int, k: int, model: str, pairs: pl.DataFrame, tokens: float
) -> Result:
    """`tokens` is the mean that a pair may have."""
    count = pairs.height
    request = {"method": method, "width": width, "k": k, "model": model, "pairs": pairs.rows()}
    command = [python, str(Path(__file__).with_name("tropt_rival.py"))]
    given = json.dumps({**request, "tokens": tokens * count})
    answer = json.loads(subprocess.check_output(command, input=given, text=True).splitlines()[-1])
    spent, seconds = answer["tokens"] / count, answer["seconds"] / count
    return Result(method, f"k = {k}, width {width}", answer["k"], spent, seconds, only_k=k)
