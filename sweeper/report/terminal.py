"""How the commands print. Results go to stdout, all else to stderr; tokens are never printed raw."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweeper.core.text import make_visible
from sweeper.execution.progress import Progress

_Shown = TypeVar("_Shown")
_LEAST_LINE_SECONDS, _MOST_LINE_SECONDS = 10.0, 60.0


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, because the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        complain(prefix + record.getMessage())


def set_up_logging() -> None:
    for package in ("sweeper", "actors", "bounds", "jobs"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(*lines: str) -> None:
    print(*map(_escape_unprintable, lines), sep="\n")


def complain(message: str) -> None:
    print(_escape_unprintable(message), file=sys.stderr, flush=True)


def format_traceback(text: str) -> str:
    """Indent a traceback under the message that it belongs to."""
    return "\n".join(f"    {_escape_unprintable(line)}" for line in text.rstrip().split("\n"))


def _escape_unprintable(line: str) -> str:
    return "".join(c if c.isprintable() else make_visible(c) for c in line)


@contextmanager
def redirect_stdout() -> Iterator[None]:
    """Send stdout to stderr, for libraries that print, vLLM's workers among them."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def show(result: _Shown, as_text: Callable[[_Shown], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        as_text(result)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        grid.add_column(header, justify="right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(grid)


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
