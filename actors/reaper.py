"""Ends a private Ray's processes as soon as its driver lets go of it, even by being killed.

Left to themselves, Ray's agents outlive a killed driver by a minute or more.
"""

import shutil
import signal
import sys
from contextlib import suppress

import psutil

MARK = "SWEEPER_PRIVATE_RAY"
"""All that the Ray starts inherits this variable. Its value is that Ray's private home."""


def _find_marked_processes(home: str) -> list[psutil.Process]:
    marked = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == home:
                marked.append(process)
    return marked


def main(home: str) -> None:
    for ending in (signal.SIGTERM, signal.SIGUSR2):  # Slurm sends them to every process of a step
        signal.signal(ending, signal.SIG_IGN)
    sys.stdin.read()  # returns when the driver's end of the pipe closes
    for _ in range(50):
        if not (processes := _find_marked_processes(home)):
            break
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
