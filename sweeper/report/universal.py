"""The report's part on one prompt for many pairs."""

from collections.abc import Sequence

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sweeper.report.names import describe_model, format_folder_name
from sweeper.report.section import Exhibit, Section
from sweeper.report.style import panels, series
from sweeper.report.wording import format_universal, tabulate_universal
from sweeper.results.run import RunResults
from sweeper.results.universal import UniversalResults


def make_section(
    universals: UniversalResults, runs: Sequence[RunResults], name: str = "universal"
) -> Section:
    """Make the report's part on a universal search.

    The first of the `runs` that swept the same pairs is shown beside it.
    """
    findings = universals.summarise(next(filter(universals.is_matched_by, runs), None))
    title = f"One prompt for many pairs: {format_folder_name(universals.location)}"
    model = describe_model(universals.stored.manifest)
    lines = [f"The model is {model}.", *format_universal(findings)]
    if not findings["prompts"]:
        return Section(title, lines, model=model)
    numbers = universals.tabulate(findings)
    caption = "The share of pairs that one prompt reaches, with 95% intervals clustered by state."
    exhibit = Exhibit(name, numbers, _draw_shares(numbers), caption)
    return Section(title, lines, [tabulate_universal(findings)], [exhibit], model)


def _draw_shares(numbers: pl.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    names = {
        "held_out": "one prompt, held-out pairs",
        "searched": "one prompt, searched pairs",
        "per_pair": "a prompt for each held-out pair",
    }
    for index, (column, name) in enumerate(names.items()):
        if numbers[column].count():
            axes.plot(numbers["k"], numbers[column], label=name, **series(index))
    if numbers["held_out"].count():
        axes.fill_between(numbers["k"], numbers["low"], numbers["high"], color="0.85", linewidth=0)
    axes.set(xlabel="prompts of at most k tokens", ylabel="pairs reached", ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=11))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize=9)
    return figure
