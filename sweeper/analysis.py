"""Comparing runs from Python."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from sweeper.core.errors import InputError, format_suggestion
from sweeper.results import study
from sweeper.results.paired import ComparedRun, compare_runs, couple_by_seed, read_seed
from sweeper.results.run import RunResults
from sweeper.run import Run, open_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RunName = RunResults | str | os.PathLike[str]


def compare(a: RunName | Sequence[RunName], b: RunName | Sequence[RunName]) -> pl.DataFrame:
    """Compare two runs on the pairs that they share, with a row for each k.

    `only_a` and `only_b` count the pairs that one reaches and the other does not. `difference` is
    a's ε less b's, `low` and `high` its 95% interval, and `p` is exact. Both take the pairs of a state
    as one cluster. Two lists of runs are coupled by their seeds, and pooled.
    """
    sides = [_open_side(side) for side in (a, b)]
    if len(couples := couple_by_seed(*sides)) < max(map(len, sides)):
        ours, theirs = ([read_seed(run) for run in side] for side in sides)
        raise InputError(
            f"Each side needs one run for each seed, and they have the seeds {ours} and {theirs}."
        )
    difference = compare_runs(couples)
    if not difference.pairs:
        raise InputError(
            "These runs have finished no pair in common. Give both one pairs file, or sample with "
            "the same seed and, across tokenizers, with pairs.unit: word."
        )
    return difference.points.drop("search_may_miss")


def plot_comparison(comparison: pl.DataFrame) -> "Figure":
    """Draw what `compare` returned: the difference in ε at each k, with its interval."""
    from sweeper.report.figures import draw_differences  # matplotlib is slow to import
    from sweeper.report.notebook import show_in_notebook

    return show_in_notebook(draw_differences(comparison.with_columns(label=pl.lit("a less b"))))


def select_runs(folder: str | os.PathLike[str], **values: Any) -> list[Run]:
    """Open those runs of a study that have these values of its varied keys, as the study file has them."""
    if (opened := study.open_study(os.fspath(folder))) is None:
        raise InputError(f"{folder} holds no study.")
    for key in values.keys() - {*opened.varied}:
        raise InputError(
            f"The study does not vary '{key}'. {format_suggestion(key, opened.varied)}"
        )
    if not (names := opened.find_names(values)):
        raise InputError(f"No run of {folder} has {values}.")
    return [open_run(f"{opened.location}/{name}") for name in names]


def _open_side(side: Any) -> list[ComparedRun]:
    runs = side if isinstance(side, list | tuple) else [side]
    if not runs or not all(isinstance(run, RunResults | str | os.PathLike) for run in runs):
        raise InputError(
            f"A comparison takes runs, their folders, or lists of either; got {side!r:.60}."
        )
    opened = [ComparedRun(run if isinstance(run, RunResults) else open_run(run)) for run in runs]
    if len({read_seed(run) for run in opened}) < len(opened):
        raise InputError("Two runs of one side have the same seed. They may differ only in that.")
    return opened
