"""The `sweeper` command. Each command imports what it needs, so that the light ones start fast."""

import logging
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from jobs import options as flags
from jobs import terminal
from sweeper.core.errors import InputError, RunError

if TYPE_CHECKING:
    from sweeper.job.config import Job
    from sweeper.planning.request import Request

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Measures how far prompts can steer a language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
@flags.takes_job(*flags.RUN_FLAGS, "retry_failed", make=flags.make_run_request)
def run(request: "Request") -> None:
    """Run a sweep, or resume it.

    A run folder in place of the job resumes that run, or with --out repeats it.
    """
    if request.job.out is None:
        raise InputError("Say where the run goes: --out DIR, or 'out' in the job.")
    from actors.session import Session
    from actors.sweep import sweep
    from sweeper.report.figures import curve_png
    from sweeper.results.export import write_file
    from sweeper.results.giving_away import giving_away_in_words

    with Session() as session:
        finished = sweep(request, session)
    state, plot = finished.status(), f"{finished.location}/curve.png"
    terminal.show_status(state)
    for line in giving_away_in_words(finished.results().filter("in_curve")):
        terminal.say(line)
    try:
        write_file(plot, curve_png(finished))
    except InputError as error:
        raise RunError(f"The run is finished and stored, but its plot is not. {error}") from None
    terminal.say(f"Plot: {plot}")
    if state["failed"]:
        raise RunError(f"{state['failed']} pair(s) failed. Add --retry-failed to try them again.")


@app.command()
@flags.takes_job(*flags.RUN_FLAGS)
def pairs(job: "Job", to: flags.To) -> None:
    """Write a job's pairs to a file."""
    from sweeper.job.record import input_paths
    from sweeper.results.export import check_destination, write_table

    check_destination(to, input_paths(job.model_dump()))
    from actors.sweep import make_pairs
    from sweeper.results.run import LATER_PAIR_COLUMNS, PAIR_COLUMNS

    frame = make_pairs(job).select(*PAIR_COLUMNS, *LATER_PAIR_COLUMNS)
    write_table(frame, to)
    log.info("Wrote %d pairs to %s.", frame.height, to)


@app.command()
@flags.takes_job(*flags.RUN_FLAGS)
def plan(job: "Job", as_json: flags.Json = False) -> None:
    """Say what a job will take, without loading its weights."""
    from sweeper.planning.estimate import estimate
    from sweeper.planning.plan import make_plan

    terminal.show(estimate(make_plan(job)), terminal.show_plan, as_json)


@app.command()
def status(folder: flags.Folder, as_json: flags.Json = False) -> None:
    """Show a run's progress and its curve so far."""
    from sweeper.results.run import status_of

    terminal.show(status_of(folder), terminal.show_status, as_json)


@app.command()
def export(
    folder: flags.Folder,
    to: flags.To,
    attempts: Annotated[bool, Option("--attempts", help="One row an attempt.")] = False,
    published: Annotated[bool, Option("--published", help="In the authors' columns.")] = False,
) -> None:
    """Write a run's results, one row a pair."""
    from sweeper.job.record import input_paths
    from sweeper.results.export import check_destination, write_table
    from sweeper.results.published import as_published
    from sweeper.results.run import open_run
    from sweeper.store.budgets import in_words

    if attempts and published:
        raise InputError("Give --attempts or --published, not both.")
    opened = open_run(folder)
    check_destination(to, [*input_paths(opened.manifest["job"]), opened.manifest["imported_path"]])
    frame = opened.attempts() if attempts else opened.results()
    if opened.manifest["extends"] and not attempts and (state := opened.status())["extension"]:
        log.warning(
            "The run is being extended. The rows with in_curve are its earlier curve, at a budget "
            "of %s, even where their status is pending.",
            in_words(state["curve_budgets"]),
        )
    if published and (left_out := frame.height - (frame := as_published(frame)).height):
        log.warning("%d rows are left out: these columns cannot show an unfinished pair.", left_out)
    write_table(frame, to)
    log.info("Wrote %d rows to %s.", frame.height, to)


@app.command()
def report(
    folders: Annotated[
        list[str], Argument(metavar="DIR...", help="One run, or several to overlay.")
    ],
    out: Annotated[str | None, Option(help="Where to write. The default is DIR/report.")] = None,
    model: Annotated[
        str | None, Option(help="Whose tokenizer spells an imported run's ids.")
    ] = None,
) -> None:
    """Write figures, tables and one HTML page."""
    from sweeper.report.page import write_report
    from sweeper.results.run import open_run

    runs, decode = [open_run(folder) for folder in folders], None
    if model is not None:
        from sweeper.work.verify import decoder

        decode = decoder(runs, model)
    destination = out or (f"{runs[0].location}/report" if len(runs) == 1 else "report")
    terminal.say(write_report(runs, destination.rstrip("/"), decode))


@app.command("import")
def import_(
    table: Annotated[Path, Argument(help="A result table in the authors' columns.")],
    out: Annotated[str, Option(help="The run folder to make.")],
) -> None:
    """Turn one of the authors' result tables into a run folder."""
    from sweeper.results.run import open_run
    from sweeper.work.importing import import_table

    import_table(table, out)
    terminal.show_status(open_run(out).status())


@app.command()
def verify(
    folder: flags.Folder,
    model: Annotated[str | None, Option(help="The default is the run's own.")] = None,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    gpus: flags.Gpus = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Replay a run's witnesses, and show those that miss."""
    from sweeper.results.run import open_run

    opened = open_run(folder)
    from sweeper.work.verify import verify as replay_all

    given = {"model": model, "dtype": dtype, "device": device, "gpus": gpus, "settings": settings}
    terminal.show(replay_all(opened, flags.overrides(given)), terminal.show_verdict, as_json)


@app.command()
def audit(
    folder: flags.Folder,
    sample: Annotated[int, Option(min=1, help="How many pairs to search again.")] = 50,
    factor: Annotated[float, Option(help="How many times the run's budget each gets.")] = 10,
    model: Annotated[str | None, Option(help="Where the run's model is, if it has moved.")] = None,
    engine: flags.Engine = None,
    device: flags.Device = None,
    replicas: flags.Replicas = None,
    gpus: flags.Gpus = None,
    address: flags.Address = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Estimate how much a larger budget would lower a finished run's curve."""
    from sweeper.results.run import open_run

    opened = open_run(folder)
    from actors.audit import audit as search_again
    from actors.session import Session

    given = {"model": model, "engine": engine, "device": device, "replicas": replicas}
    given |= {"gpus": gpus, "address": address}
    with Session() as session:
        hardware = flags.overrides({**given, "settings": settings})
        found = search_again(opened, sample, factor, hardware, session)
    terminal.show(found, terminal.show_audit, as_json)


@app.command()
@flags.takes_job("model", "seed", "strategy", "budget", "forbid_target", *flags.ENGINE_FLAGS)
def reach(
    job: "Job",
    x0: flags.State,
    y: Annotated[
        list[str], Option("--y", help="The target, with any leading space. Repeat it for several.")
    ],
    weights: Annotated[
        list[float] | None, Option("--weight", help="One for each --y, with goal.distance.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Find a short prompt for one pair."""
    from sweeper.work.reach import reach as search

    with terminal.stdout_to_stderr():
        keys = job.model_dump(exclude_unset=True, exclude={"model"})
        found = search(job.model, x0, y if y[1:] or weights else y[0], y_weights=weights, **keys)
    terminal.show(asdict(found), partial(terminal.show_reach, job=job), as_json)


@app.command()
@flags.takes_job("model", "out", "seed", "replicas", "address", *flags.ENGINE_FLAGS)
def explore(
    job: "Job",
    x0: flags.State,
    k: Annotated[int, Option("--k", min=1, help="The longest prompt.")] = 4,
    budget: Annotated[int | None, Option(min=1, help="Model tokens for k > 1 [100,000].")] = None,
    as_json: flags.Json = False,
) -> None:
    """Find every next token that one-token prompts reach, and more with longer ones."""
    import polars as pl

    from actors.explore import explore as grow
    from sweeper.report.figures import reachable_png
    from sweeper.results.export import write_file, write_table

    result = grow(job, x0, k, budget)
    write_table(
        pl.DataFrame(result["reachable"], infer_schema_length=None),
        f"{result['out']}/reachable.csv",
    )
    write_file(f"{result['out']}/reachable.png", reachable_png(result["sizes"]))
    terminal.show(result, terminal.show_exploration, as_json)


@app.command()
def bounds(
    x0: flags.State,
    model: flags.Model = None,
    k: Annotated[int, Option("--k", min=1, help="The length of the prompt.")] = 2,
    plot: Annotated[str, Option(help="Where the plot against k goes.")] = "bounds.png",
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Bound what any prompt can do to each attention head of the first layer."""
    from bounds.plot import bounds_png
    from bounds.survey import survey
    from sweeper.results.export import write_file

    result = survey(flags.make_job({"model": model, "settings": settings}), x0, k)
    write_file(plot, bounds_png(result))
    terminal.show({**result, "plot": plot}, terminal.show_bounds, as_json)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    terminal.set_up_logging()
    try:
        app()
    except (InputError, RunError) as error:
        terminal.complain(str(error))
        for note in getattr(error, "__notes__", ()):
            print(terminal.harmless_lines(note), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        terminal.complain("This machine ran out of memory. What a run had finished is stored.")
        sys.exit(1)
    except SystemExit as ending:
        if ending.code not in (130, 15):  # what Typer makes of Ctrl-C, and Ray of SIGTERM
            raise
        terminal.complain("Stopped. What a run had finished is stored; the same command resumes.")
        sys.exit(1)
