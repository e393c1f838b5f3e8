"""What goes into a report, from the folders that the user names."""

from collections.abc import Sequence

from sweeper.core.errors import InputError
from sweeper.report import study, universal
from sweeper.report.section import Section
from sweeper.results.folders import open_study, open_universals, sweep_around, universals_inside
from sweeper.results.run import RunResults


def gathered(
    locations: Sequence[str], lengths: Sequence[int] = ()
) -> tuple[list[RunResults], list[Section]]:
    """`lengths` are the k at which a study's runs are compared."""
    runs, sections, searches = [], [], []
    for location in locations:
        if own := open_study(location):
            if locations[1:]:
                raise InputError(f"{location} is a study. Name it alone, or name runs inside it.")
            runs, sections = list(own.runs.values()), [study.section(own, lengths)]
        elif found := open_universals(location):
            searches.append(found)
        else:
            runs.append(RunResults(location))
    if lengths and not sections:
        raise InputError("--k chooses the lengths at which a study's runs are compared.")
    searches += filter(None, map(universals_inside, runs))
    for number, found in enumerate({one.location: one for one in searches}.values(), 1):
        sweeps = [*filter(None, [sweep_around(found)]), *runs]
        sections.append(universal.section(found, sweeps, f"universal_{number}".removesuffix("_1")))
    return runs, sections
