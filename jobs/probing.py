"""The commands that look at a single state."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jobs import options as flags
from jobs.running import run_on_ray
from sweeper.report import terminal

if TYPE_CHECKING:
    from sweeper.config.job import Job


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


@flags.add_job_flags("model", "seed", "strategy", "budget", "forbid_target", *flags.ENGINE_FLAGS)
def reach(
    job: "Job",
    y: Annotated[
        list[str], Option("--y", help="The target, with any leading space. Repeat it for several.")
    ],
    x0: Annotated[
        str, Option("--x0", help="The state, as text. The placement 'alone' has none.")
    ] = "",
    weights: Annotated[
        list[float] | None, Option("--weight", help="One for each --y, with goal.distance.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Find a short prompt for one pair."""
    with _pause_collector():
        from sweeper.api import reach as search
        from sweeper.report import views

    with terminal.redirect_stdout():
        keys = job.model_dump(exclude_unset=True, exclude={"model"})
        outcome = search(job.model, x0, y if y[1:] or weights else y[0], y_weights=weights, **keys)
    terminal.show(asdict(outcome), partial(views.show_reach, job=job), as_json)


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

    result = run_on_ray(ExploreExperiment(job, x0, k, budget))
    write_table(
        pl.DataFrame(result["reachable"], infer_schema_length=None),
        f"{result['out']}/reachable.csv",
    )
    write_file(f"{result['out']}/reachable.png", render_reachable_png(result["sizes"]))
    terminal.show(result, views.show_exploration, as_json)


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
