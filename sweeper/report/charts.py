"""The charts of a report on sweeps. Each is drawn from one frame of numbers, saved beside it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sweeper.report import aggregates
from sweeper.report.figures import (
    EPSILON,
    LENGTH,
    add_legend,
    draw_by_group,
    draw_curves,
    make_panel_per_run,
    plot_curves,
    split_by,
    split_runs,
    style_line,
)
from sweeper.report.style import choose_colour, format_label, panels, series


@dataclass(frozen=True)
class Chart:
    """A figure that a report of sweeps may have: how to get its numbers, and how to draw them."""

    name: str
    caption: str
    numbers: Callable[[aggregates.ReportedRun], pl.DataFrame]
    draw: Callable[[pl.DataFrame], Figure]
    is_wanted: Callable[[pl.DataFrame], bool] = lambda numbers: True


def _draw_by_bits(frame: pl.DataFrame) -> Figure:
    figure = draw_curves(frame.with_columns(k="bits"))
    figure.axes[0].set_xlabel("prompt length in bits")
    return figure


def _draw_audited(frame: pl.DataFrame) -> Figure:
    figure, runs = make_panel_per_run(frame)
    for axes, points, colour in runs:
        axes.plot(points["k"], points["epsilon"], label="the run", **style_line(1, 2, colour))
        estimate = points.drop("epsilon").rename({"audited": "epsilon"})
        estimate = estimate.with_columns(what=pl.lit("with the audit's effort"))
        plot_curves(axes, estimate, "what", colour=colour)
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
    axes.set(xlabel=LENGTH, ylabel="ln ε(k)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=11))
    add_legend(axes)
    return figure


def _draw_needed_k(frame: pl.DataFrame, column: str) -> Figure:
    figure, runs = make_panel_per_run(frame)
    longest = int(frame["k"].fill_null(1).to_numpy().max())
    top, widest = longest + max(1.5, longest / 6), 1.5 * max(frame[column].to_numpy().max(), 1)
    for axes, rows, colour in runs:
        k = rows["k"].cast(pl.Float64).fill_null(top).to_numpy()
        x, y = rows[column].to_numpy(), k + np.random.default_rng(0).uniform(-0.22, 0.22, len(k))
        dots = {"alpha": min(0.8, max(0.15, 12 / len(k) ** 0.5)), "rasterized": len(k) > 10_000}
        axes.scatter(x[k < top], y[k < top], 9, colour or choose_colour(1), linewidths=0, **dots)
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
    figure, runs = make_panel_per_run(frame, size=(6.0, 7.5), share="x")
    most = max(counts.height for _, counts in split_by(frame, "run"))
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
    figure, runs = make_panel_per_run(frame)
    for axes, points, colour in runs:
        for index, (k, line) in enumerate(lines := split_by(points, "k")):
            style = {
                **style_line(index, len(lines), colour),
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
