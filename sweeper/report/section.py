"""A part of the report that only some runs have."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
from matplotlib.figure import Figure

Cells = list[list[str]]
"""A header, then the rows."""


@dataclass(frozen=True)
class Exhibit:
    """Numbers that are saved as `name`.csv, and their figure if they have one."""

    name: str
    numbers: pl.DataFrame
    figure: Figure | None = None
    caption: str = ""


@dataclass(frozen=True)
class Section:
    """A heading with the sentences, tables and figures under it."""

    title: str
    lines: Sequence[str] = ()
    tables: Sequence[Cells] = ()
    exhibits: Sequence[Exhibit] = ()
    model: str | None = None
    """Its name, where it is that of no run in the report."""
