"""What goes into a report, from the folders that the user names."""

from collections.abc import Sequence

from sweeper.core.errors import InputError
from sweeper.report import study, universal
from sweeper.report.section import Section
from sweeper.results.folders import (
    open_study,
    open_sweep_around,
    open_universals,
    open_universals_inside,
)
from sweeper.results.run import RunResults


def gather_inputs(
    locations: Sequence[str], lengths: Sequence[int] = ()
) -> tuple[list[RunResults], list[Section]]:
    """Open the folders, and return their runs and the sections that only some reports have.

    `lengths` are the k at which a study's runs are compared.
    """
    runs, sections, searches = [], [], []
    for location in locations:
        if opened := open_study(location):
            if locations[1:]:
                raise InputError(f"{location} is a study. Name it alone, or name runs inside it.")
            runs, sections = list(opened.runs.values()), [study.make_section(opened, lengths)]
        elif universals := open_universals(location):
            searches.append(universals)
        else:
            runs.append(RunResults(location))
    if lengths and not sections:
        raise InputError("--k chooses the lengths at which a study's runs are compared.")
    searches += filter(None, map(open_universals_inside, runs))
    for number, universals in enumerate(
        {search.location: search for search in searches}.values(), 1
    ):
        sweeps = [*filter(None, [open_sweep_around(universals)]), *runs]
        sections.append(
            universal.make_section(universals, sweeps, f"universal_{number}".removesuffix("_1"))
        )
    return runs, sections
