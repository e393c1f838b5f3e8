"""The attempts behind a run's curve."""

from collections.abc import Sequence

import polars as pl

from sweeper.results.run import Run


def attempts_under(run: Run, budgets: Sequence[int | None]) -> pl.DataFrame:
    """Leaves out the attempts that were made after the budget was raised beyond these."""
    attempts = run.attempts()
    return attempts if budgets[-1] is None else attempts.filter(pl.col("budget") <= budgets[-1])
