"""The `sweeper` command's entry: its version, its errors and its exit codes."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from jobs.commands import app
from sweeper.core.errors import InputError, RunError
from sweeper.report import terminal


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        terminal.say(f"sweeper {version('reachability-sweeper')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_show_version, is_eager=True, help="Show the version."
)


@app.callback()
def _options(_: Annotated[bool, _VERSION] = False) -> None:
    pass


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    terminal.set_up_logging()
    try:
        app()
    except (InputError, RunError) as error:
        terminal.complain(str(error))
        for note in getattr(error, "__notes__", ()):
            print(terminal.format_traceback(note), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        terminal.complain("This machine ran out of memory. What a run had finished is stored.")
        sys.exit(1)
    except SystemExit as ending:
        if ending.code not in (130, 15):  # what Typer makes of Ctrl-C, and Ray of SIGTERM
            raise
        terminal.complain("Stopped. What a run had finished is stored; the same command resumes.")
        sys.exit(1)
