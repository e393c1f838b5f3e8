"""Draws curves of ε: for one run, for several on the same axes, or with a panel for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from sweeper.report import aggregates
from sweeper.report.names import name_model_of
from sweeper.report.style import choose_colour, format_label, panels, render, series, shade
from sweeper.results.curves import list_never_tried
from sweeper.results.findings import ReachableCount
from sweeper.results.run import RunResults

LENGTH = "prompt length k"
EPSILON = "ε(k): share of pairs not reached"
_INSIDE, _BRIEF_LABEL = 4, 32  # entries of a legend, and their characters


def split_by(frame: pl.DataFrame, column: str) -> list[tuple[str, pl.DataFrame]]:
    return [(str(key), rows) for (key,), rows in frame.group_by(column, maintain_order=True)]


def split_runs(frame: pl.DataFrame, column: str = "run") -> list[tuple[int, str, pl.DataFrame]]:
    """Give each run's number, name and rows. Its `place` keeps its colour where others are absent."""
    has_places = column == "run" and "place" in frame.columns
    return [
        (rows["place"][0] if has_places else index, name, rows)
        for index, (name, rows) in enumerate(split_by(frame, column))
    ]


def make_panel_per_run(
    frame: pl.DataFrame, **layout: Any
) -> tuple[Figure, Iterator[tuple[Axes, pl.DataFrame, str | None]]]:
    """Give each run's panel and rows, and its colour if it has to be told from others."""
    runs = split_runs(frame)
    figure, axes = panels(len(runs), **{"share": "xy", **layout})
    colours = [choose_colour(index) if index or runs[1:] else None for index, _, _ in runs]
    for panel, (_, name, _), colour in zip(axes, runs, colours, strict=True):
        panel.set_title(format_label(name), fontsize=10, color=colour or "black")
    return figure, zip(axes, (rows for *_, rows in runs), colours, strict=True)


def style_line(index: int, count: int, colour: str | None) -> dict[str, Any]:
    """Style one of so many lines. Those of one run among several are shades of its colour."""
    return series(index) | ({"color": shade(colour, index, count)} if colour else {})


def add_legend(axes: Axes, title: str | None = None) -> None:
    """Add a legend. A long one would hide the curves, so it goes under them."""
    labels, figure = axes.get_legend_handles_labels()[1], axes.get_figure(root=True)
    style: dict[str, Any] = {"title": title, "frameon": False, "fontsize": 9}
    longest = max(map(len, labels), default=0)
    if figure is None or (len(labels) <= _INSIDE and longest <= _BRIEF_LABEL):
        axes.legend(**style)
        return
    columns = 2 if longest <= _BRIEF_LABEL // 2 else 1
    figure.set_figheight(figure.get_figheight() + 0.19 * len(labels) / columns)
    under = axes.transAxes + ScaledTranslation(0, -0.45, figure.dpi_scale_trans)  # the axis's room
    axes.legend(
        loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=under, ncols=columns, **style
    )


def plot_curves(
    axes: Axes,
    frame: pl.DataFrame,
    column: str,
    title: str | None = None,
    colour: str | None = None,
) -> None:
    groups = split_runs(frame, column)
    step = min(0.06, 0.4 / len(groups))
    for place, (index, name, points) in enumerate(groups):
        k = points["k"] + step * (place - (len(groups) - 1) / 2)  # so that the bars do not overlap
        bars = [points["epsilon"] - points["low"], points["high"] - points["epsilon"]]
        style = {**style_line(index, len(groups), colour), "elinewidth": 0.7, "capsize": 2}
        axes.errorbar(
            k, points["epsilon"], np.array(bars).clip(min=0), label=format_label(name), **style
        )
        if "audited" in points.columns and points["audited"].count():
            line = {"color": style["color"], "linestyle": ":", "linewidth": 1.2, "marker": "_"}
            axes.plot(k, points["audited"], label=f"{format_label(name)}: audited", **line)
        if "proved_at_least" in points.columns and len(
            proved := points["proved_at_least"].drop_nulls()
        ):
            mark = {"color": style["color"], "marker": "*", "markersize": 11, "linestyle": ""}
            axes.plot(
                1,
                proved[0],
                label=f"{format_label(name)}: proved lower bound",
                fillstyle="none",
                **mark,
            )
    axes.set(xlabel=LENGTH, ylabel=EPSILON, ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=11))
    add_legend(axes, title)


def draw_curves(frame: pl.DataFrame, column: str = "run") -> Figure:
    figure, (axes,) = panels(1)
    plot_curves(axes, frame, column)
    return figure


def draw_differences(frame: pl.DataFrame) -> Figure:
    """Draw each `label`'s paired difference. It has the colour of its `run`, where it names one."""
    figure = draw_curves(frame.with_columns(run="label", epsilon="difference"))
    reach = 1.1 * max(0.05, frame.select(pl.max_horizontal("high", -pl.col("low")).max()).item())
    figure.axes[0].set(ylabel="paired difference in ε", ylim=(-reach, reach))
    figure.axes[0].axhline(0, color="0.4", linewidth=0.8)
    return figure


def draw_by_group(frame: pl.DataFrame, column: str, title: str) -> Figure:
    figure, runs = make_panel_per_run(frame)
    for axes, points, colour in runs:
        plot_curves(axes, points, column, title, colour)
    return figure


def draw_curve(run: RunResults) -> Figure:
    status = run.status()  # the rows of a large run would take far more memory
    proved = pl.lit(status["epsilon_1_lower_bound"] or None, pl.Float64)
    points = run.curve().filter(~pl.col("k").is_in(list_never_tried(status["untried"])))
    audited = aggregates.read_audited_curve(status["audit"]).select("k", "audited")
    return draw_curves(
        points.join(audited, on="k", how="left", maintain_order="left").with_columns(
            run=pl.lit(name_model_of(run, brief=True)),
            proved_at_least=pl.when(pl.col("k") == 1).then(proved),
        )
    )


def render_curve_png(run: RunResults) -> bytes:
    return render(draw_curve(run), "png")


def render_reachable_png(sizes: Sequence[ReachableCount]) -> bytes:
    figure, (axes,) = panels(1)
    axes.plot([s["k"] for s in sizes], [s["size"] for s in sizes], color="0.5", linewidth=1)
    for exact, name in ((True, "exact"), (False, "lower bound")):
        if points := [s for s in sizes if s["exact"] == exact]:
            style = {**series(0 if exact else 2), "linestyle": "", "markersize": 7}
            axes.plot([s["k"] for s in points], [s["size"] for s in points], label=name, **style)
    axes.set(
        xlabel="prompts of at most k tokens", ylabel="next tokens within reach", ylim=(0, None)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return render(figure, "png")
