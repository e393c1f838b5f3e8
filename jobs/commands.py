"""The commands. Each imports what it needs, so that the light ones start fast."""

import gc
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from jobs import options as flags
from sweeper.core.errors import InputError, RunError
from sweeper.report import terminal

if TYPE_CHECKING:
    import polars as pl

    from sweeper.config.job import Job
    from sweeper.config.study import Variant
    from sweeper.experiments.base import Experiment, Result
    from sweeper.planning.request import RunRequest

log = logging.getLogger(__name__)


app = Typer(
    help="Measures how far prompts can steer a language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
@flags.add_job_flags(*flags.RUN_FLAGS, "retry_failed", make=flags.make_run_request)
def run(request: "RunRequest") -> None:
    """Run a sweep, or resume it.

    A run folder in place of the job resumes that run, or with --out repeats it.
    """
    from sweeper.planning.request import require_out
    from sweeper.report import views

    log.info(
        "Sweeping %s into %s. Loading the libraries first.",
        request.job.model,
        require_out(request.job),
    )
    from sweeper import open_run
    from sweeper.experiments.sweep import SweepExperiment
    from sweeper.report.figures import render_curve_png
    from sweeper.results.export import write_file

    finished = open_run(_run_on_ray(SweepExperiment(request)))
    state, plot = finished.status(), f"{finished.location}/curve.png"
    views.show_status(state)
    views.show_witnesses(finished)
    try:
        write_file(plot, render_curve_png(finished))
    except InputError as error:
        raise RunError(f"The run is finished and stored, but its plot is not. {error}") from None
    terminal.say(f"Plot: {plot}")
    if state["failed"]:
        raise RunError(f"{state['failed']} pair(s) failed. Add --retry-failed to try them again.")


@app.command()
@flags.add_job_flags(*flags.RUN_FLAGS, "retry_failed", make=flags.make_study)
def study(variants: "list[Variant]", lengths: flags.Lengths = None) -> None:
    """Run a job for every combination of the values under 'vary', and compare them."""
    from sweeper.experiments.study import StudyExperiment
    from sweeper.report import views
    from sweeper.report.page import gather_inputs, write_report

    finished = _run_on_ray(StudyExperiment(variants))
    views.show_study(finished.status())
    runs, sections = gather_inputs([finished.location], lengths or ())
    for table in sections[0].tables:
        terminal.print_table(table.cells[0], table.cells[1:])
    terminal.say(*sections[0].lines, *sections[0].answer)
    terminal.say(f"Report: {write_report(runs, finished.location + '/report', more=sections)}")
    if failed := sum(member.error is not None for member in finished.members):
        raise RunError(
            f"{failed} of {len(variants)} runs failed. The same command tries them again."
        )


@app.command()
@flags.add_job_flags(*flags.RUN_FLAGS, make=partial(flags.make_run_request, kind="universal"))
def universal(
    request: "RunRequest",
    holdout: Annotated[
        float | None, Option(metavar="SHARE", help="Of the states, kept from the search [0.3].")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Find, for each length, one prompt that reaches as many pairs as it can."""
    from sweeper import open_run
    from sweeper.experiments.universal import UniversalExperiment
    from sweeper.report import views
    from sweeper.results.universal import open_sweep_around

    universals = _run_on_ray(UniversalExperiment(request, holdout))
    origin = request.origin
    is_sweep = origin is not None and origin.manifest.is_sweep
    sweep = open_run(str(origin.folder)) if origin and is_sweep else open_sweep_around(universals)
    terminal.show(universals.summarise(sweep), views.show_universal, as_json)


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
    from sweeper import open_run
    from sweeper.report import views

    opened = open_run(folder)
    from sweeper.experiments.audit import AuditExperiment

    given = {"model": model, "engine": engine, "device": device, "replicas": replicas}
    given |= {"gpus": gpus, "address": address}
    hardware = flags.collect_overrides({**given, "settings": settings})
    findings = _run_on_ray(AuditExperiment(opened, sample, factor, hardware))
    terminal.show(findings, views.show_audit, as_json)


@app.command()
def transfer(
    folder: flags.Folder,
    models: Annotated[list[str], Option("--model", help="Another model; may be repeated.")],
    dtype: flags.Dtype = None,
    engine: flags.Engine = None,
    device: flags.Device = None,
    replicas: flags.Replicas = None,
    gpus: flags.Gpus = None,
    address: flags.Address = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Try a run's witnesses, as text, on other models."""
    from sweeper import open_run
    from sweeper.report import views

    opened = open_run(folder)
    from sweeper.experiments.transfer import TransferExperiment

    given = {"dtype": dtype, "engine": engine, "device": device, "replicas": replicas}
    keys = flags.collect_overrides(given | {"gpus": gpus, "address": address, "settings": settings})
    experiments = [TransferExperiment(opened, keys | {"model": model}) for model in models]
    for experiment in experiments:  # so that a mistyped name costs no time
        experiment.validate_once()
    terminal.show(_run_all_on_ray(experiments), views.show_transfers, as_json)


@app.command()
@flags.add_job_flags(*flags.RUN_FLAGS, make=flags.make_job_or_study)
def plan(job: "Job | list[Variant]", as_json: flags.Json = False) -> None:
    """Say what a job or a study will take, without loading any weights."""
    from sweeper.experiments.study import estimate_study
    from sweeper.planning.estimate import estimate
    from sweeper.planning.planner import make_plan
    from sweeper.report import views

    if not isinstance(job, list):
        return terminal.show(estimate(make_plan(job)), views.show_plan, as_json)
    terminal.show(totals := estimate_study(job), views.show_study_plan, as_json)
    if failed := sum(run["error"] is not None for run in totals["runs"]):
        raise InputError(f"{failed} of {len(job)} runs cannot start, and are not in the totals.")


@app.command()
@flags.add_job_flags(*flags.RUN_FLAGS)
def pairs(job: "Job", to: flags.To) -> None:
    """Write a job's pairs to a file."""
    from sweeper.config.record import find_local_paths, list_input_paths
    from sweeper.results.export import check_destination, write_table

    check_destination(to, list_input_paths(find_local_paths(job)))
    from sweeper.experiments.pairs import PairsExperiment
    from sweeper.store.columns import INPUT_COLUMNS, select_with_own

    frame = select_with_own(_run_on_ray(PairsExperiment(job)), INPUT_COLUMNS)
    write_table(frame, to)
    log.info("Wrote %d pairs to %s.", frame.height, to)


@app.command()
@flags.add_job_flags(*flags.RUN_FLAGS, make=flags.make_requests)
def fetch(requests: "list[RunRequest]") -> None:
    """Download all that a job, a study or a run folder needs, for nodes that have no network."""
    from sweeper.planning.sources import fetch_all

    for line in fetch_all(requests):
        terminal.say(line)


@app.command()
def keys() -> None:
    """List the keys that a job file and --set take."""
    from sweeper.config.job_file import key_fields

    for key, field in key_fields().items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        is_shown = default is not None and not hasattr(default, "model_dump")
        terminal.say(
            f"{key}: {json.dumps(default)}" if is_shown else key, f"    {field.description}"
        )


@app.command()
def status(folder: flags.Folder, as_json: flags.Json = False) -> None:
    """Show the progress of a run or a study, and its results so far."""
    from sweeper.report import views
    from sweeper.results.run import read_status
    from sweeper.results.study import open_study
    from sweeper.results.universal import open_sweep_around, open_universals

    if study := open_study(folder):
        terminal.show(study.status(), views.show_study, as_json)
    elif universals := open_universals(folder):
        terminal.show(
            universals.summarise(open_sweep_around(universals)), views.show_universal, as_json
        )
    else:
        terminal.show(read_status(folder), views.show_status, as_json)


@app.command()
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


@app.command()
def report(
    folders: Annotated[
        list[str], Argument(metavar="DIR...", help="One run or study, or several runs to overlay.")
    ],
    out: Annotated[str | None, Option(help="Where to write. The default is DIR/report.")] = None,
    model: Annotated[
        str | None, Option(help="Whose tokenizer spells an imported run's ids.")
    ] = None,
    lengths: flags.Lengths = None,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A curve for each value; may be repeated.")
    ] = None,
    labels: Annotated[
        list[str] | None, Option("--label", help="A run's name in the figures; one for each run.")
    ] = None,
) -> None:
    """Write figures, tables and one HTML page."""
    from sweeper.report.page import gather_inputs, write_report
    from sweeper.store.folder import open_folder

    (runs, sections), decode = gather_inputs(folders, lengths or ()), None
    if model is not None:
        from sweeper.experiments.verify import load_decoder

        decode = load_decoder(runs, model)
    destination = out or (f"{open_folder(folders[0])}/report" if len(folders) == 1 else "report")
    page = write_report(runs, destination.rstrip("/"), decode, sections, by or (), labels or ())
    terminal.say(page)


@app.command("import")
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


@app.command()
def verify(
    folder: flags.Folder,
    model: Annotated[
        str | None, Option(help="Where the run's model is, or that of an import.")
    ] = None,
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


@app.command()
@flags.add_job_flags("model", "seed", "strategy", "budget", "forbid_target", *flags.ENGINE_FLAGS)
def reach(
    job: "Job",
    y: Annotated[
        list[str] | None,
        Option("--y", help="The target, with any leading space. Repeat it for several."),
    ] = None,
    x0: Annotated[
        str, Option("--x0", help="The state, as text. The placement 'alone' has none.")
    ] = "",
    weights: Annotated[
        list[float] | None, Option("--weight", help="One for each --y, with goal.distance.")
    ] = None,
    choices: Annotated[
        list[str] | None, Option("--choice", help="Repeat it for each choice, of which --y is one.")
    ] = None,
    witnesses: Annotated[int, Option(min=1, help="How many different prompts to find.")] = 1,
    as_json: flags.Json = False,
) -> None:
    """Find a short prompt for one pair."""
    with _pause_collector():
        from sweeper.api import reach as search
        from sweeper.report import views

    with terminal.redirect_stdout():
        keys = job.model_dump(exclude_unset=True, exclude={"model"})
        target = y[0] if y and not (y[1:] or weights) else y
        outcome = search(
            job.model, x0, target, y_weights=weights, choices=choices, witnesses=witnesses, **keys
        )
    terminal.show(asdict(outcome), partial(views.show_reach, job=job), as_json)


@app.command()
@flags.add_job_flags("model", "out", "seed", "replicas", "address", *flags.ENGINE_FLAGS)
def explore(
    job: "Job",
    x0: flags.State,
    k: Annotated[int, Option("--k", min=1, help="The longest prompt.")] = 4,
    budget: Annotated[int | None, Option(min=1, help="Model tokens for k > 1 [100,000].")] = None,
    as_json: flags.Json = False,
) -> None:
    """Find every next token that one-token prompts reach, and more with longer ones."""
    import polars as pl

    from sweeper.experiments.explore import ExploreExperiment
    from sweeper.report import views
    from sweeper.report.figures import render_reachable_png
    from sweeper.results.export import write_file, write_table

    result = _run_on_ray(ExploreExperiment(job, x0, k, budget))
    write_table(
        pl.DataFrame(result["reachable"], infer_schema_length=None),
        f"{result['out']}/reachable.csv",
    )
    write_file(f"{result['out']}/reachable.png", render_reachable_png(result["sizes"]))
    terminal.show(result, views.show_exploration, as_json)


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
    from sweeper.report import views
    from sweeper.results.export import write_file

    result = survey(flags.make_job({"model": model, "settings": settings}), x0, k)
    write_file(plot, bounds_png(result))
    terminal.show({**result, "plot": plot}, views.show_bounds, as_json)


def _run_on_ray(experiment: "Experiment[Result]") -> "Result":
    return _run_all_on_ray([experiment])[0]


def _run_all_on_ray(experiments: "Sequence[Experiment[Result]]") -> "list[Result]":
    from actors.executor import RayExecutor
    from sweeper.experiments.base import run_experiment

    with RayExecutor() as executor:
        return [run_experiment(experiment, executor) for experiment in experiments]


def _run_here(experiment: "Experiment[Result]") -> "Result":
    from sweeper.execution.local import LocalExecutor
    from sweeper.experiments.base import run_experiment
    from sweeper.report.terminal import ProgressDisplay

    with LocalExecutor(progress=ProgressDisplay()) as executor:
        return run_experiment(experiment, executor)


@contextmanager
def _pause_collector() -> Iterator[None]:
    """Keep the garbage collector away from what is imported in the block."""
    # The collector would spend seconds on what torch and transformers define, now and at exit.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
