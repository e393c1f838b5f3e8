"""The parts of a report, and the files in which their figures and numbers are saved."""

import base64
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import polars as pl
from matplotlib.figure import Figure

from sweeper.report.output_folder import Files
from sweeper.report.style import render, render_narrow
from sweeper.results.export import to_csv

Cells = list[list[str]]
"""A header, then the rows."""
_LARGEST_EMBEDDED = 10_000_000  # bytes; a million pairs would make a page that no browser opens
_MEDIA = {"png": "image/png", "pdf": "application/pdf", "csv": "text/csv"}


@dataclass(frozen=True)
class Exhibit:
    """Numbers that are saved as `name`.csv, and their figure if they have one."""

    name: str
    numbers: pl.DataFrame
    figure: Figure | None = None
    caption: str = ""


@dataclass(frozen=True)
class TextTable:
    cells: Cells
    title: str = ""
    name: str = ""
    """Where it has one, it is also saved as `name`.tex."""
    is_prose: bool = False


@dataclass(frozen=True)
class Offer:
    """Text with a button that copies it."""

    title: str
    words: str
    text: str
    doubt: str | None = None


@dataclass(frozen=True)
class Section:
    """A question, its `answer` beside the first figure, and then the details."""

    title: str
    answer: Sequence[str] = ()
    lines: Sequence[str] = ()
    tables: Sequence[TextTable] = ()
    exhibits: Sequence[Exhibit] = ()
    _: KW_ONLY
    offers: Sequence[Offer] = ()
    methods: str = ""
    leads: bool = False
    """Whether its question is that of the whole page, which then opens with it."""
    varied: Sequence[str] = ()
    """The job keys in which the report's runs are meant to differ."""
    model: str | None = None
    """Its name, where it is that of no run in the report."""


@dataclass(frozen=True)
class Download:
    """A file of the report, and the address at which the page offers it."""

    name: str
    address: str


@dataclass(frozen=True)
class ShownExhibit:
    """An exhibit as the page holds it."""

    caption: str
    csv: Download
    pdf: Download | None = None
    picture: str = ""
    narrow_picture: str = ""
    is_wide: bool = False


def save_download(name: str, data: bytes, files: Files) -> Download:
    files[name] = data
    return Download(name, name if len(data) > _LARGEST_EMBEDDED else _embed(name, data))


def save_exhibit(exhibit: Exhibit, files: Files) -> ShownExhibit | None:
    """Add an exhibit's CSV and figure to the files.

    One with no data still gets its files, which programs may count on, but is not shown.
    """
    csv = save_download(f"{exhibit.name}.csv", to_csv(exhibit.numbers), files)
    if (figure := exhibit.figure) is None:
        return ShownExhibit(exhibit.caption, csv)
    png = files[f"{exhibit.name}.png"] = render(figure, "png")
    figure.set_layout_engine("none")  # laying it out again would take as long as drawing it
    pdf = save_download(f"{exhibit.name}.pdf", render(figure, "pdf"), files)
    if exhibit.numbers.is_empty():
        return None
    is_wide = figure.get_figwidth() > 8
    pictures = (_embed("png", png), _embed("png", render_narrow(figure)))
    return ShownExhibit(exhibit.caption, csv, pdf, *pictures, is_wide)


def _embed(name: str, data: bytes) -> str:
    media = _MEDIA.get(name.rpartition(".")[2], "application/octet-stream")
    return f"data:{media};base64,{base64.b64encode(data).decode()}"
