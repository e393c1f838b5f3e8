"""Plots a study's measures against a key that it varies."""

from collections.abc import Sequence
from typing import Any

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter

from sweeper.report.section import Exhibit
from sweeper.report.study_measures import (
    list_measures,
)
from sweeper.report.style import format_label, panels, series
from sweeper.results.study import Study


def plot_by_key(study: Study, runs: pl.DataFrame, key: str, lengths: Sequence[int]) -> Exhibit:
    """Plot the runs against model size where that tells them apart, and else against the values."""
    values = runs[key].unique(maintain_order=True).to_list()
    is_size = key == "model" and runs["parameters"].drop_nulls().n_unique() == len(values) > 1
    x = pl.col("parameters") if is_size else pl.col(key).replace_strict(values, range(len(values)))
    rest = [other for other in study.varied if other not in (key, "seed")]
    named = (pl.lit(f"{other}: ") + pl.col(other) for other in rest)
    placed = runs.with_columns(
        x=x, line=pl.concat_str(named, separator=", ") if rest else pl.lit("")
    )
    figure = _draw(placed, lengths)
    for axes in figure.axes:
        if is_size:
            axes.set(xscale="log", xlabel="parameters")
            axes.set_xticks(
                sizes := placed["x"].unique(), map(EngFormatter(places=0, sep=""), sizes)
            )
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            is_crowded = sum(map(len, values)) > 24
            tilt: dict[str, Any] = {"rotation": 25, "ha": "right"} if is_crowded else {}
            axes.set_xticks(range(len(values)), map(format_label, values), **tilt)
            axes.set(xlabel=key, xlim=(-0.4, len(values) - 0.6))
    caption = (
        f"Reach and mean k against {'model size' if is_size else key}. Each point is a run, with "
        "the 95% interval of its reach; a line joins the means over seeds."
    )
    return Exhibit(f"study_by_{key.replace('.', '_')}", runs, figure, caption)


def _draw(placed: pl.DataFrame, lengths: Sequence[int]) -> Figure:
    shown = {name: form for name, form in list_measures(lengths).items() if name != "mean_bits"}
    figure, panes = panels(
        len(shown), size=(3.2, 3.0), across=2 if len(shown) == 4 else 3, share="x"
    )
    lines = placed.partition_by("line")
    for axes, (name, (heading, _)) in zip(panes, shown.items(), strict=True):
        for index, line in enumerate(lines):
            points, style = line.drop_nulls(name), series(index)
            means = points.group_by("x").agg(pl.mean(name)).sort("x")
            axes.plot(means["x"], means[name], **{**style, "marker": ""})
            axes.plot(
                points["x"],
                points[name],
                label=format_label(line["line"][0]),
                **{**style, "linestyle": ""},
            )
            if name != "mean_k":
                ends = (points[f"{name}_low"], points[f"{name}_high"])
                axes.vlines(points["x"], *ends, style["color"], linewidth=0.7, alpha=0.6)
        axes.set_title(heading, fontsize=10)
        if name == "mean_k":
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        else:
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    if lines[1:]:
        handles = panes[-1].get_legend_handles_labels()
        figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return figure
