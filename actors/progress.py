"""A running driver's figures: to the terminal, to the run folder, and out as Ray metrics."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any, Self

from ray.util.metrics import Gauge
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from actors.driver import Driver
from actors.pace import Pace
from sweeper.store.lease import Lease

log = logging.getLogger(__name__)

LINE_SECONDS = 10.0
_GAUGES = {
    "done": "Pairs that are finished",
    "total": "Distinct pairs in the run",
    "failed": "Pairs that failed under this driver",
    "tokens_per_second": "Model tokens a second",
    "seconds_left": "Estimated seconds to the end",
    "replicas": "Replicas with their model loaded",
    "replicas_waiting": "Replicas that wait for a node",
    "replicas_lost": "Replicas lost under this driver",
}


class Watch:
    """Called at each turn of the driver's loop."""

    def __init__(self, driver: Driver, unit: str, lease: Lease | None, run: str) -> None:
        self._driver, self._unit, self._lease = driver, unit, lease
        self._pace = Pace()
        self._started = self._sample_at = time.monotonic()
        self._line_at = self._started + LINE_SECONDS
        self._gauges = {
            name: Gauge(f"sweeper_{name}", description, ("run",)).set_default_tags({"run": run})
            for name, description in _GAUGES.items()
        }
        columns = (SpinnerColumn(), BarColumn(14), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=Console(stderr=True), disable=not sys.stderr.isatty()
        )
        self._task = self._bar.add_task("", total=driver.workload.total)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._sample_at = self._line_at = 0
        self()
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self) -> None:
        now = time.monotonic()
        if now < self._sample_at:
            return
        self._sample_at = now + 1
        figures = self._figures(now)
        if self._lease is not None:
            self._lease.figures = self._lease.figures | figures
        for name, gauge in self._gauges.items():
            if figures[name] is not None:
                gauge.set(figures[name])
        line = self._line(figures)
        self._bar.update(self._task, completed=figures["done"], description=line)
        if self._bar.disable and now >= self._line_at:  # in a job's log, a bar is a flood of lines
            log.info("%s", line)
            self._line_at = now + min(60, max(LINE_SECONDS, (now - self._started) / 20))

    def _figures(self, now: float) -> dict[str, Any]:
        driver = self._driver
        done = driver.workload.total - driver.workload.remaining
        self._pace.note(now, driver.workload.remaining, driver.model_tokens)
        return {
            "done": done,
            "total": driver.workload.total,
            "failed": driver.failed,
            "tokens_per_second": self._pace.tokens_per_second,
            "seconds_left": self._pace.seconds_left,
            "replicas": len(driver.pool.ready),
            "replicas_waiting": len(driver.pool.waiting),
            "replicas_lost": driver.pool.lost,
        }

    def _line(self, figures: dict[str, Any]) -> str:
        parts = [f"{figures['done']:,}/{figures['total']:,} {self._unit}"]
        if figures["seconds_left"]:
            parts.append(f"about {timedelta(seconds=round(figures['seconds_left']))} left")
        if figures["tokens_per_second"]:
            parts.append(f"{figures['tokens_per_second']:,.0f} tokens/s")
        parts.append(
            f"{figures['replicas']} replica(s)" if figures["replicas"] else "starting replicas"
        )
        if figures["failed"]:
            parts.append(f"{figures['failed']} failed")
        return ", ".join(parts)
