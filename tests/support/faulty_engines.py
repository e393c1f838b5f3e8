"""Stand-in engines that misbehave. Run it to drive a job, given as JSON, with a slow exact one."""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.stand_in import StandIn


@dataclass(frozen=True)
class Poisoned(StandIn):
    """Harms its replica on meeting one state, for as long as a file exists."""

    state: tuple = ()
    harm: str = "exit"
    switch: str = ""

    def replay(self, batch):
        if Path(self.switch).exists() and any(problem.after == self.state for problem, _ in batch):
            if self.harm == "hang":
                Path(self.switch).unlink()
                time.sleep(1000)
            if self.harm == "hoard":
                Path(self.switch).unlink()
                hoard = []
                for _ in range(24):
                    hoard.append(b"x" * 250_000_000)
                    time.sleep(0.2)
                time.sleep(10)
            if self.harm == "raise":
                raise RuntimeError("device-side assert")
            os.write(2, b"its last words\n")
            os._exit(1)
        return super().replay(batch)


@dataclass(frozen=True)
class SlowOnOne(StandIn):
    """Reaches nothing, and takes far longer over one state than over the others."""

    state: tuple = ()

    def margin(self, problem, prompt):
        time.sleep(0.2 if problem.after == self.state else 0.05)
        return -100.0


@dataclass(frozen=True)
class Lingering(StandIn):
    """Only one state needs a prompt, and that takes for as long as a file exists."""

    state: tuple = ()
    switch: str = ""

    def margin(self, problem, prompt):
        while len(prompt) and Path(self.switch).exists():
            time.sleep(0.1)
        return 1.0 if len(prompt) or problem.after != self.state else -1.0


class Broken(StandIn):
    def replay(self, batch):
        raise RuntimeError("no kernel image")


def cannot_load():
    raise OSError("the weights are torn")


def hangs_on_loading():
    time.sleep(1000)


def crashes_on_loading():
    os._exit(1)


if __name__ == "__main__":
    from tests.support.sweeps import sweep_on_ray

    sweep_on_ray(json.loads(sys.argv[1]), StandIn(tokens_per_second=float(sys.argv[2])))
