"""Running the product as a user does, and waiting for it."""

import json
import logging
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

ROOT = Path(__file__).parents[2]
SWEEPER = [sys.executable, "-m", "jobs"]
_PORTS = iter(range(20_000 + os.getpid() % 100 * 100, 32_000))
_MARK = "SWEEPER_TEST_FAMILY"


def data(name):
    path = Path(os.environ.get("SWEEPER_DATA", ROOT / "data")) / name
    if not path.exists():
        pytest.skip(f"needs {name}: set SWEEPER_DATA (docs/development.md)")
    return path


def thorough(*cases):
    """Cases of a parametrised test that `make test` leaves to `make test-thorough`."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.thorough) for row in rows]


@contextmanager
def logging_kept_as_it_is():
    """Undoes the command line's set-up of the loggers, which later tests would otherwise meet."""
    loggers = map(logging.getLogger, ("sweeper", "actors", "bounds", "jobs"))
    saved = [(logger, logger.handlers[:], logger.propagate, logger.level) for logger in loggers]
    try:
        yield
    finally:
        for logger, handlers, propagate, level in saved:
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)


def write_pairs(path, count, seed=0):
    rng = random.Random(seed)
    rows = [
        {
            "x0_ids": rng.choices(range(1, 300), k=rng.randint(3, 9)),
            "y_ids": [rng.randrange(1, 300)],
        }
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.5)  # reading a run is costly, and would starve what is waited for
    return result


def free_port():
    """Never the same twice, and below the range from which the system hands out ports itself."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def stored_attempts(out):
    from sweeper import InputError, open_run

    try:
        return open_run(out).attempts().height
    except InputError:
        return 0


class Family:
    """Processes that a test starts and all their descendants, known by an inherited variable."""

    def __init__(self):
        self.environment = {**os.environ, _MARK: uuid.uuid4().hex}
        self.scratch = tempfile.mkdtemp(dir="/tmp")  # short enough for the paths of sockets

    def start(self, *command, **options):
        return subprocess.Popen(list(map(str, command)), env=self.environment, text=True, **options)

    def run(self, *command, **options):
        arguments = list(map(str, command))
        return subprocess.run(
            arguments, env=self.environment, text=True, capture_output=True, **options
        )

    def alive(self, title=""):
        members = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get(_MARK) == self.environment[_MARK]
                if ours and title in " ".join(process.cmdline()):
                    members.append(process)
        return members

    def end(self):
        while processes := self.alive():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.1)


@contextmanager
def family_of_processes():
    family = Family()
    family.environment["SPT_NOENV"] = "1"  # or setting a process's title overwrites its variables
    try:
        yield family
    finally:
        family.end()
        shutil.rmtree(family.scratch, ignore_errors=True)


def replica_spec(job, footprint, engine):
    """What sizing reads of a job, for a model that need not be here."""
    from sweeper.execution.executor import ReplicaSpec

    hardware = {
        key: getattr(job, key) for key in ("device", "gpus", "replicas", "address", "runtime")
    }
    loader = SimpleNamespace(engine=engine)
    return ReplicaSpec(
        loader=loader, footprint=footprint, requested_engine=job.engine, run_name="", **hardware
    )
