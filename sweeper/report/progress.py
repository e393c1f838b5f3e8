"""Shows a running stage's progress on stderr."""

import sys
import time
from datetime import timedelta

import rich.progress
from rich.console import Console

from sweeper.execution.progress import Progress

_LEAST_LINE_SECONDS, _MOST_LINE_SECONDS = 10.0, 60.0


class ProgressDisplay:
    """A bar on a terminal. Elsewhere a bar would be a flood, so it prints a line now and then."""

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None
        self._started: float | None = None
        self._line_at = 0.0

    def __call__(self, progress: Progress) -> None:
        if self._bar is not None or sys.stderr.isatty():
            self._draw_bar(progress)
        else:
            self._print_line(progress)

    def _draw_bar(self, progress: Progress) -> None:
        if (bar := self._bar) is None:
            bar = self._bar = rich.progress.Progress(
                rich.progress.SpinnerColumn(),
                rich.progress.BarColumn(14),
                rich.progress.TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
            )
            bar.add_task("", total=progress.total)
            bar.start()
        bar.update(bar.task_ids[0], completed=progress.done, description=format_progress(progress))
        if progress.is_last:
            bar.stop()
            self._bar = None

    def _print_line(self, progress: Progress) -> None:
        now = time.monotonic()
        if self._started is None:
            self._started, self._line_at = now, now + _LEAST_LINE_SECONDS
        if progress.is_last or now >= self._line_at:
            print(format_progress(progress), file=sys.stderr, flush=True)
            pause = max(_LEAST_LINE_SECONDS, (now - self._started) / 20)
            self._line_at = now + min(_MOST_LINE_SECONDS, pause)
        if progress.is_last:
            self._started = None


def format_progress(progress: Progress) -> str:
    parts = [f"{progress.done:,}/{progress.total:,} {progress.unit}"]
    if progress.seconds_left:
        parts.append(f"about {timedelta(seconds=round(progress.seconds_left))} left")
    if progress.tokens_per_second:
        parts.append(f"{progress.tokens_per_second:,.0f} tokens/s")
    parts.append(f"{progress.replicas} replica(s)" if progress.replicas else "starting replicas")
    if progress.failed:
        parts.append(f"{progress.failed} failed")
    return ", ".join(parts)
