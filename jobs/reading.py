"""The commands that read results."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from jobs import options as flags
from sweeper.core.errors import InputError
from sweeper.report import terminal

if TYPE_CHECKING:
    import polars as pl

    from sweeper.experiments.base import Experiment, Result

log = logging.getLogger(__name__)


def _run_here(experiment: "Experiment[Result]") -> "Result":
    from sweeper.execution.local import LocalExecutor
    from sweeper.experiments.base import run_experiment
    from sweeper.report.progress import ProgressDisplay

    with LocalExecutor(progress=ProgressDisplay()) as executor:
        return run_experiment(experiment, executor)


def status(folder: flags.Folder, as_json: flags.Json = False) -> None:
    """Show the progress of a run or a study, and its results so far."""
    from sweeper.report import views
    from sweeper.results.folders import open_study, open_sweep_around, open_universals
    from sweeper.results.run import read_status

    if study := open_study(folder):
        terminal.show(study.status(), views.show_study, as_json)
    elif universals := open_universals(folder):
        terminal.show(
            universals.summarise(open_sweep_around(universals)), views.show_universal, as_json
        )
    else:
        terminal.show(read_status(folder), views.show_status, as_json)


def export(
    folder: flags.Folder,
    to: flags.To,
    attempts: Annotated[bool, Option("--attempts", help="One row an attempt.")] = False,
    published: Annotated[bool, Option("--published", help="In the authors' columns.")] = False,
) -> None:
    """Write a run's results, one row a pair."""
    from sweeper import open_run
    from sweeper.config.record import list_input_paths
    from sweeper.results.export import check_destination, write_table
    from sweeper.results.published import convert_to_published
    from sweeper.store.budget import BudgetSchedule

    if attempts and published:
        raise InputError("Give --attempts or --published, not both.")
    opened = open_run(folder)
    check_destination(to, list_input_paths(opened.stored.manifest.local_paths))
    if opened.stored.manifest.extends and not attempts and (state := opened.status())["extension"]:
        log.warning(
            "The run is being extended. The rows with in_curve are its earlier curve, at a budget "
            "of %s, even where their status is pending.",
            BudgetSchedule.of(state["curve_budgets"]).format_limits(),
        )
    read = written = 0

    def convert(chunk: "pl.DataFrame") -> "pl.DataFrame":
        nonlocal read, written
        converted = convert_to_published(chunk) if published else chunk
        read, written = read + chunk.height, written + converted.height
        return converted

    write_table(map(convert, opened.stream_attempts() if attempts else opened.stream_results()), to)
    if left_out := read - written:
        log.warning("%d rows are left out: these columns cannot show an unfinished pair.", left_out)
    log.info("Wrote %d rows to %s.", written, to)


def report(
    folders: Annotated[
        list[str], Argument(metavar="DIR...", help="One run or study, or several runs to overlay.")
    ],
    out: Annotated[str | None, Option(help="Where to write. The default is DIR/report.")] = None,
    model: Annotated[
        str | None, Option(help="Whose tokenizer spells an imported run's ids.")
    ] = None,
    lengths: flags.Lengths = None,
) -> None:
    """Write figures, tables and one HTML page."""
    from sweeper.report.inputs import gather_inputs
    from sweeper.report.page import write_report
    from sweeper.store.folder import open_folder

    (runs, sections), decode = gather_inputs(folders, lengths or ()), None
    if model is not None:
        from sweeper.experiments.verify import load_decoder

        decode = load_decoder(runs, model)
    destination = out or (f"{open_folder(folders[0])}/report" if len(folders) == 1 else "report")
    terminal.say(write_report(runs, destination.rstrip("/"), decode, sections))


def import_(
    table: Annotated[Path, Argument(help="A result table in the authors' columns.")],
    out: Annotated[str, Option(help="The run folder to make.")],
) -> None:
    """Turn one of the authors' result tables into a run folder."""
    from sweeper import open_run
    from sweeper.experiments.import_table import ImportExperiment
    from sweeper.report import views

    _run_here(ImportExperiment(table, out))
    views.show_status(open_run(out).status())


def verify(
    folder: flags.Folder,
    model: Annotated[str | None, Option(help="The default is the run's own.")] = None,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    gpus: flags.Gpus = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Replay a run's witnesses, show those that miss, and exit 1 if any does."""
    from sweeper import open_run
    from sweeper.report import views

    opened = open_run(folder)
    from sweeper.experiments.verify import VerifyExperiment

    given = {"model": model, "dtype": dtype, "device": device, "gpus": gpus, "settings": settings}
    verdict = _run_here(VerifyExperiment(opened, flags.collect_overrides(given)))
    terminal.show(verdict, views.show_verdict, as_json)
    if verdict["missed"]:
        raise Exit(1)
