"""Each figure is drawn from one frame of numbers, which is saved beside it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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

_K = "prompt length k"
EPSILON = "ε(k): share of pairs not reached"
_INSIDE, _BRIEF_LABEL = 4, 32  # entries of a legend, and their characters


@dataclass(frozen=True)
class Chart:
    """A figure that a report of sweeps may have: how to get its numbers, and how to draw them."""

    name: str
    caption: str
    numbers: Callable[[aggregates.ReportedRun], pl.DataFrame]
    draw: Callable[[pl.DataFrame], Figure]
    is_wanted: Callable[[pl.DataFrame], bool] = lambda numbers: True


def _split_by(frame: pl.DataFrame, column: str) -> list[tuple[str, pl.DataFrame]]:
    return [(str(key), rows) for (key,), rows in frame.group_by(column, maintain_order=True)]


def split_runs(frame: pl.DataFrame, column: str = "run") -> list[tuple[int, str, pl.DataFrame]]:
    """Give each run's number, name and rows. Its `place` keeps its colour where others are absent."""
    has_places = column == "run" and "place" in frame.columns
    return [
        (rows["place"][0] if has_places else index, name, rows)
        for index, (name, rows) in enumerate(_split_by(frame, column))
    ]


def _make_panel_per_run(
    frame: pl.DataFrame, **layout: Any
) -> tuple[Figure, Iterator[tuple[Axes, pl.DataFrame, str | None]]]:
    """Give each run's panel and rows, and its colour if it has to be told from others."""
    runs = split_runs(frame)
    figure, axes = panels(len(runs), **{"share": "xy", **layout})
    colours = [choose_colour(index) if index or runs[1:] else None for index, _, _ in runs]
    for panel, (_, name, _), colour in zip(axes, runs, colours, strict=True):
        panel.set_title(format_label(name), fontsize=10, color=colour or "black")
    return figure, zip(axes, (rows for *_, rows in runs), colours, strict=True)


def _style_line(index: int, count: int, colour: str | None) -> dict[str, Any]:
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


def _plot_curves(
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
        style = {**_style_line(index, len(groups), colour), "elinewidth": 0.7, "capsize": 2}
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
    axes.set(xlabel=_K, ylabel=EPSILON, ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=11))
    add_legend(axes, title)


def draw_curves(frame: pl.DataFrame, column: str = "run") -> Figure:
    figure, (axes,) = panels(1)
    _plot_curves(axes, frame, column)
    return figure


def draw_differences(frame: pl.DataFrame) -> Figure:
    """Draw each `label`'s paired difference. It has the colour of its `run`, where it names one."""
    figure = draw_curves(frame.with_columns(run="label", epsilon="difference"))
    reach = 1.1 * max(0.05, frame.select(pl.max_horizontal("high", -pl.col("low")).max()).item())
    figure.axes[0].set(ylabel="paired difference in ε", ylim=(-reach, reach))
    figure.axes[0].axhline(0, color="0.4", linewidth=0.8)
    return figure


def _draw_by_bits(frame: pl.DataFrame) -> Figure:
    figure = draw_curves(frame.with_columns(k="bits"))
    figure.axes[0].set_xlabel("prompt length in bits")
    return figure


def draw_by_group(frame: pl.DataFrame, column: str, title: str) -> Figure:
    figure, runs = _make_panel_per_run(frame)
    for axes, points, colour in runs:
        _plot_curves(axes, points, column, title, colour)
    return figure


def _draw_audited(frame: pl.DataFrame) -> Figure:
    figure, runs = _make_panel_per_run(frame)
    for axes, points, colour in runs:
        axes.plot(points["k"], points["epsilon"], label="the run", **_style_line(1, 2, colour))
        estimate = points.drop("epsilon").rename({"audited": "epsilon"})
        estimate = estimate.with_columns(what=pl.lit("with the audit's effort"))
        _plot_curves(axes, estimate, "what", colour=colour)
    return figure


def _draw_logarithm(frame: pl.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    for index, name, points in split_runs(frame):
        slope, style = points["slope"][0], series(index)
        fit = "" if slope is None else f": slope {slope:.2f}"
        axes.plot(
            points["k"],
            points["log_epsilon"],
            label=format_label(name) + fit,
            **{**style, "linestyle": ""},
        )
        if slope is not None:
            axes.plot(points["k"], points["fitted"], **{**style, "marker": ""})
    axes.set(xlabel=_K, ylabel="ln ε(k)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=11))
    add_legend(axes)
    return figure


def _draw_needed_k(frame: pl.DataFrame, column: str) -> Figure:
    figure, runs = _make_panel_per_run(frame)
    longest = int(frame["k"].fill_null(1).to_numpy().max())
    top, widest = longest + max(1.5, longest / 6), 1.5 * max(frame[column].to_numpy().max(), 1)
    for axes, rows, colour in runs:
        k = rows["k"].cast(pl.Float64).fill_null(top).to_numpy()
        x, y = rows[column].to_numpy(), k + np.random.default_rng(0).uniform(-0.22, 0.22, len(k))
        dots = {"alpha": min(0.8, max(0.15, 12 / len(k) ** 0.5)), "rasterized": len(k) > 10_000}
        axes.scatter(x[k < top], y[k < top], 9, colour or "#0072b2", linewidths=0, **dots)
        axes.scatter(x[k == top], y[k == top], 16, "black", marker="x", linewidths=0.7)
        axes.axhline((longest + top) / 2, color="0.4", linewidth=0.7, linestyle=":")
        ticks = list(range(0, longest + 1, max(1, longest // 10)))
        axes.set_yticks([*ticks, top], [*map(str, ticks), "not\nreached"])
        axes.set(ylim=(-0.6, top + 0.7), ylabel="shortest known k")
        if column == "base_rank":
            axes.set_xscale("symlog", linthresh=1, linscale=0.4)
            axes.set(xlim=(-0.3, widest), xlabel="rank of the target with no prompt")
        else:
            axes.set_xlabel("loss on the target with no prompt (nats)")
    return figure


def _draw_tokens(frame: pl.DataFrame) -> Figure:
    figure, runs = _make_panel_per_run(frame, size=(6.0, 7.5), share="x")
    most = max(counts.height for _, counts in _split_by(frame, "run"))
    for axes, counts, colour in runs:
        names = [
            f"id {token}" if text is None else f"{format_label(text, spaces=True)}  ({token})"
            for token, text in counts["token_id", "token"].rows()
        ]
        axes.barh(range(counts.height), counts["count"], color=colour or "0.35")
        axes.set_yticks(range(counts.height), names, fontsize=8)
        axes.set(xlabel="times in a witness", ylim=(most - 0.4, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False, axis="y")
    return figure


def _draw_by_budget(frame: pl.DataFrame) -> Figure:
    figure, runs = _make_panel_per_run(frame)
    for axes, points, colour in runs:
        for index, (k, line) in enumerate(lines := _split_by(points, "k")):
            style = {
                **_style_line(index, len(lines), colour),
                "markevery": 6,
                "drawstyle": "steps-post",
            }
            axes.plot(line["model_tokens"], line["epsilon"], label=f"k ≤ {k}", **style)
        axes.set(
            xscale="log", xlabel="model tokens spent on a pair", ylabel=EPSILON, ylim=(-0.02, 1.02)
        )
        axes.legend(frameon=False, fontsize=9)
    return figure


CHARTS = (
    Chart(
        "epsilon",
        "ε against k, with 95% intervals clustered by state. Where a run has an audit, a dotted "
        "line is what that expects of more search.",
        aggregates.compute_epsilon,
        draw_curves,
    ),
    Chart(
        "audit",
        "What the audit's effort would leave of ε on all pairs, with 95% intervals for its sample.",
        lambda subject: aggregates.read_audited_curve(subject.audit),
        _draw_audited,
        lambda numbers: not numbers.is_empty(),
    ),
    Chart(
        "epsilon_by_bits",
        "ε against the prompt's length in bits: k times log2 of the number of tokens it may hold.",
        aggregates.compute_epsilon_by_bits,
        _draw_by_bits,
        lambda numbers: numbers["alphabet"].n_unique() > 1,
    ),
    Chart(
        "epsilon_by_state_length",
        "ε against k for each length of state.",
        partial(aggregates.compute_epsilon_by_length, column="x0_length"),
        partial(draw_by_group, column="length", title="tokens in the state"),
        lambda numbers: set(numbers["length"]) != {"0"},
    ),
    Chart(
        "epsilon_by_target_length",
        "ε against k for each length of target.",
        partial(aggregates.compute_epsilon_by_length, column="y_length"),
        partial(draw_by_group, column="length", title="tokens in the target"),
        lambda numbers: not set(numbers["length"]) <= {"1"},
    ),
    Chart(
        "log_epsilon",
        "ln ε with its least-squares line. Points where ε is 0 are left out.",
        aggregates.fit_log_epsilon,
        _draw_logarithm,
    ),
    *(
        Chart(
            f"k_by_base_{what}",
            f"The needed k against the target's {what} with no prompt. Crosses are misses.",
            partial(aggregates.list_needed_k, column=f"base_{what}"),
            partial(_draw_needed_k, column=f"base_{what}"),
        )
        for what in ("loss", "rank")
    ),
    Chart(
        "prompt_tokens",
        "The 40 commonest tokens in the witnesses.",
        aggregates.count_prompt_tokens,
        _draw_tokens,
    ),
    Chart(
        "epsilon_by_budget",
        "ε had each pair's search been stopped at this cost. A flat end does not show that a larger "
        "budget would find no more; 'sweeper audit' measures that.",
        aggregates.compute_epsilon_by_budget,
        _draw_by_budget,
    ),
)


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
