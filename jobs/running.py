"""The commands that take a job, or put replicas to work."""

import json
import logging
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jobs import options as flags
from sweeper.core.errors import InputError, RunError
from sweeper.report import terminal

if TYPE_CHECKING:
    from sweeper.config.job import Job
    from sweeper.config.study import Variant
    from sweeper.experiments.base import Experiment, Result
    from sweeper.planning.request import RunRequest

log = logging.getLogger(__name__)


def run_on_ray(experiment: "Experiment[Result]") -> "Result":
    from actors.executor import RayExecutor
    from sweeper.experiments.base import run_experiment

    with RayExecutor() as executor:
        return run_experiment(experiment, executor)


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

    finished = open_run(run_on_ray(SweepExperiment(request)))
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


@flags.add_job_flags(*flags.RUN_FLAGS)
def pairs(job: "Job", to: flags.To) -> None:
    """Write a job's pairs to a file."""
    from sweeper.config.record import find_local_paths, list_input_paths
    from sweeper.results.export import check_destination, write_table

    check_destination(to, list_input_paths(find_local_paths(job)))
    from sweeper.experiments.pairs import PairsExperiment
    from sweeper.results.run import LATER_PAIR_COLUMNS, PAIR_COLUMNS

    frame = run_on_ray(PairsExperiment(job)).select(*PAIR_COLUMNS, *LATER_PAIR_COLUMNS)
    write_table(frame, to)
    log.info("Wrote %d pairs to %s.", frame.height, to)


@flags.add_job_flags(*flags.RUN_FLAGS, make=flags.make_job_or_study)
def plan(job: "Job | list[Variant]", as_json: flags.Json = False) -> None:
    """Say what a job or a study will take, without loading any weights."""
    from sweeper.experiments.study import estimate_study
    from sweeper.planning.estimate import estimate
    from sweeper.planning.plan import make_plan
    from sweeper.report import views

    if not isinstance(job, list):
        return terminal.show(estimate(make_plan(job)), views.show_plan, as_json)
    terminal.show(totals := estimate_study(job), views.show_study_plan, as_json)
    if failed := sum(run["error"] is not None for run in totals["runs"]):
        raise InputError(f"{failed} of {len(job)} runs cannot start, and are not in the totals.")


@flags.add_job_flags(*flags.RUN_FLAGS, make=flags.make_requests)
def fetch(requests: "list[RunRequest]") -> None:
    """Download all that a job, a study or a run folder needs, for nodes that have no network."""
    from sweeper.planning.fetch import fetch_all

    for line in fetch_all(requests):
        terminal.say(line)


def keys() -> None:
    """List the keys that a job file and --set take."""
    from sweeper.config.job_file import key_fields

    for key, field in key_fields().items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        is_shown = default is not None and not hasattr(default, "model_dump")
        terminal.say(
            f"{key}: {json.dumps(default)}" if is_shown else key, f"    {field.description}"
        )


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
    findings = run_on_ray(AuditExperiment(opened, sample, factor, hardware))
    terminal.show(findings, views.show_audit, as_json)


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
    from sweeper.results.folders import open_sweep_around

    universals = run_on_ray(UniversalExperiment(request, holdout))
    origin = request.origin
    is_sweep = origin is not None and origin.manifest.is_sweep
    sweep = open_run(str(origin.folder)) if origin and is_sweep else open_sweep_around(universals)
    terminal.show(universals.summarise(sweep), views.show_universal, as_json)


@flags.add_job_flags(*flags.RUN_FLAGS, "retry_failed", make=flags.make_study)
def study(variants: "list[Variant]", lengths: flags.Lengths = None) -> None:
    """Run a job for every combination of the values under 'vary', and compare them."""
    from sweeper.experiments.study import StudyExperiment
    from sweeper.report import views
    from sweeper.report.inputs import gather_inputs
    from sweeper.report.page import write_report

    finished = run_on_ray(StudyExperiment(variants))
    views.show_study(finished.status())
    runs, sections = gather_inputs([finished.location], lengths or ())
    for header, *rows in sections[0].tables:
        terminal.print_table(header, rows)
    terminal.say(*sections[0].lines)
    terminal.say(f"Report: {write_report(runs, finished.location + '/report', more=sections)}")
    if failed := sum(member.error is not None for member in finished.members):
        raise RunError(
            f"{failed} of {len(variants)} runs failed. The same command tries them again."
        )
