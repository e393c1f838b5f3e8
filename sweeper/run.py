"""A run as a user holds it: its results, which can also show themselves."""

import os
from typing import TYPE_CHECKING

from sweeper.results.run import RunResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run(RunResults):
    """A run as it stood when it was opened. Tables are Polars frames."""

    def plot(self) -> "Figure":
        """Draw the curve with its intervals, as a matplotlib figure that a notebook shows."""
        from sweeper.report.notebook import draw_for_notebook  # matplotlib is slow to import

        return draw_for_notebook(self)

    def _repr_html_(self) -> str:
        from sweeper.report.notebook import format_html

        return format_html(self)

    def __repr__(self) -> str:
        return f"open_run({self.location!r})"


def open_run(location: str | os.PathLike[str]) -> Run:
    """Open a run folder: a path, s3://... or gs://... Nothing in it is changed."""
    return Run(location)
