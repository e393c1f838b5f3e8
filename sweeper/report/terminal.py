"""How the commands print. Results go to stdout, all else to stderr; tokens are never printed raw."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweeper.core.text import make_visible

Result = dict[str, Any]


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


def show(result: Result, as_text: Callable[[Result], None], as_json: bool) -> None:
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
