"""The look that all figures share. Series differ in marker and dash, so greyscale loses nothing."""

import io
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from sweeper.core.text import make_visible

_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#8a6d00", "#56b4e9")
_MARKERS = "os^Dv<>P"
_DASHES = ("-", "--", "-.", (0, (6, 1, 1, 1, 1, 1)))  # dots alone are for audits
_PHONE_INCHES = 4.0


def choose_colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def shade(colour: str, step: int, steps: int) -> tuple[float, ...]:
    """One of so many shades of a colour, from itself towards white."""
    white = 0.65 * step / max(1, steps - 1)
    return tuple(part + (1 - part) * white for part in to_rgb(colour))


def series(index: int) -> dict[str, Any]:
    return {
        "color": choose_colour(index),
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "markersize": 4.5,
        "linewidth": 1.3,
    }


def panels(
    count: int,
    size: tuple[float, float] = (6.0, 4.0),
    across: int = 2,
    share: Literal["", "x", "xy"] = "",
) -> tuple[Figure, list[Axes]]:
    columns = min(count, across)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes[1:]:
        if "x" in share:
            panel.sharex(axes[0])
        if "y" in share:
            panel.sharey(axes[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.9", linewidth=0.6)
        panel.set_axisbelow(True)
    return figure, axes


def format_label(text: str, *, spaces: bool = False) -> str:
    """Return arbitrary text as a label: no mathematics, and no character that the font lacks."""
    font = get_font(findfont("DejaVu Sans"))
    shown = "".join(
        character
        if font.get_char_index(ord(character))
        else character.encode("unicode_escape").decode()
        for character in make_visible(text, spaces=spaces)
    )
    shown = shown if len(shown) <= 48 else f"{shown[:23]}…{shown[-24:]}"
    return f"\u200b{shown}".replace("$", r"\$")  # a legend drops labels that begin with _


def render(figure: Figure, form: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default Type 3 fonts
        figure.savefig(buffer, format=form, dpi=150, **options)
    return buffer.getvalue()


def render_narrow(figure: Figure) -> bytes:
    """Render a PNG whose text can be read on a phone. It leaves the panels stacked."""
    grid = figure.axes[0].get_gridspec()
    assert grid is not None, "figures are made of panels"
    height = max(3.0, 0.78 * figure.get_figheight() / grid.nrows)
    column = figure.add_gridspec(len(figure.axes), 1)
    for place, panel in enumerate(figure.axes):
        panel.set_subplotspec(column[place])
    figure.set_layout_engine("constrained")
    figure.set_size_inches(_PHONE_INCHES, height * len(figure.axes))
    return render(figure, "png", bbox_inches="tight" if figure.legends else None)


def draw_blank(message: str) -> Figure:
    figure = Figure(figsize=(6, 1))
    figure.text(0.5, 0.5, message, ha="center", va="center")
    return figure
