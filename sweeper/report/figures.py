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

from sweeper.report import aggregates
from sweeper.report.names import model_of
from sweeper.report.style import label, panels, render, series
from sweeper.results.coverage import never_tried
from sweeper.results.run import RunResults

_K = "prompt length k"
_EPSILON = "ε(k): share of pairs not reached"
_INSIDE = 6  # entries of a legend


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    numbers: Callable[[aggregates.Subject], pl.DataFrame]
    draw: Callable[[pl.DataFrame], Figure]
    is_wanted: Callable[[pl.DataFrame], bool] = lambda numbers: True


def _groups(frame: pl.DataFrame, column: str) -> list[tuple[str, pl.DataFrame]]:
    return [(str(key), own) for (key,), own in frame.group_by(column, maintain_order=True)]


def _panel_per_run(
    frame: pl.DataFrame, **layout: Any
) -> tuple[Figure, Iterator[tuple[Axes, pl.DataFrame]]]:
    runs = _groups(frame, "run")
    figure, axes = panels(len(runs), **{"share": "xy", **layout})
    for panel, (name, _) in zip(axes, runs, strict=True):
        panel.set_title(label(name), fontsize=10)
    return figure, zip(axes, (own for _, own in runs), strict=True)


def _legend(axes: Axes, title: str | None = None) -> None:
    """A long one would hide the curves, so it goes under them."""
    entries, figure = len(axes.get_legend_handles_labels()[0]), axes.get_figure(root=True)
    if entries <= _INSIDE or figure is None or figure.axes[1:]:
        axes.legend(title=title, frameon=False, fontsize=9)
    else:
        figure.set_figheight(figure.get_figheight() + 0.19 * entries)
        figure.legend(title=title, loc="outside lower center", frameon=False, fontsize=9)


def _curves(axes: Axes, frame: pl.DataFrame, column: str, title: str | None = None) -> None:
    groups = _groups(frame, column)
    step = min(0.06, 0.4 / len(groups))
    for index, (name, own) in enumerate(groups):
        k = own["k"] + step * (index - (len(groups) - 1) / 2)  # so that the bars do not overlap
        bars = [own["epsilon"] - own["low"], own["high"] - own["epsilon"]]
        style = {**series(index), "elinewidth": 0.7, "capsize": 2}
        axes.errorbar(k, own["epsilon"], np.array(bars).clip(min=0), label=label(name), **style)
        if "proved_at_least" in own.columns and len(proved := own["proved_at_least"].drop_nulls()):
            mark = {"color": style["color"], "marker": "*", "markersize": 11, "linestyle": ""}
            axes.plot(
                1, proved[0], label=f"{label(name)}: proved lower bound", fillstyle="none", **mark
            )
    axes.set(xlabel=_K, ylabel=_EPSILON, ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=11))
    _legend(axes, title)


def _overall(frame: pl.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    _curves(axes, frame, "run")
    return figure


def _by_bits(frame: pl.DataFrame) -> Figure:
    figure = _overall(frame.with_columns(k="bits"))
    figure.axes[0].set_xlabel("prompt length in bits")
    return figure


def _by_length(frame: pl.DataFrame, what: str) -> Figure:
    figure, runs = _panel_per_run(frame)
    for axes, own in runs:
        _curves(axes, own, "length", f"tokens in the {what}")
    return figure


def _audited(frame: pl.DataFrame) -> Figure:
    figure, runs = _panel_per_run(frame)
    for axes, own in runs:
        axes.plot(own["k"], own["epsilon"], label="the run", **series(1))
        estimate = own.with_columns(epsilon="audited", what=pl.lit("with the audit's effort"))
        _curves(axes, estimate, "what")
    return figure


def _logarithm(frame: pl.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    for index, (name, own) in enumerate(_groups(frame, "run")):
        slope, style = own["slope"][0], series(index)
        fit = "" if slope is None else f": slope {slope:.2f}"
        axes.plot(
            own["k"], own["log_epsilon"], label=label(name) + fit, **{**style, "linestyle": ""}
        )
        if slope is not None:
            axes.plot(own["k"], own["fitted"], **{**style, "marker": ""})
    axes.set(xlabel=_K, ylabel="ln ε(k)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=11))
    _legend(axes)
    return figure


def _needed(frame: pl.DataFrame, column: str) -> Figure:
    figure, runs = _panel_per_run(frame)
    longest = int(frame["k"].fill_null(1).to_numpy().max())
    top, widest = longest + max(1.5, longest / 6), 1.5 * max(frame[column].to_numpy().max(), 1)
    for axes, own in runs:
        k = own["k"].cast(pl.Float64).fill_null(top).to_numpy()
        x, y = own[column].to_numpy(), k + np.random.default_rng(0).uniform(-0.22, 0.22, len(k))
        dots = {"alpha": min(0.8, max(0.15, 12 / len(k) ** 0.5)), "rasterized": len(k) > 10_000}
        axes.scatter(x[k < top], y[k < top], 9, "#0072b2", linewidths=0, **dots)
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


def _tokens(frame: pl.DataFrame) -> Figure:
    figure, runs = _panel_per_run(frame, size=(6.0, 7.5), share="x")
    most = max(own.height for _, own in _groups(frame, "run"))
    for axes, own in runs:
        names = [
            f"id {token}" if text is None else f"{label(text, spaces=True)}  ({token})"
            for token, text in own["token_id", "token"].rows()
        ]
        axes.barh(range(own.height), own["count"], color="0.35")
        axes.set_yticks(range(own.height), names, fontsize=8)
        axes.set(xlabel="times in a witness", ylim=(most - 0.4, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False, axis="y")
    return figure


def _by_budget(frame: pl.DataFrame) -> Figure:
    figure, runs = _panel_per_run(frame)
    for axes, own in runs:
        for index, (k, line) in enumerate(_groups(own, "k")):
            style = {**series(index), "markevery": 6, "drawstyle": "steps-post"}
            axes.plot(line["model_tokens"], line["epsilon"], label=f"k ≤ {k}", **style)
        axes.set(
            xscale="log", xlabel="model tokens spent on a pair", ylabel=_EPSILON, ylim=(-0.02, 1.02)
        )
        axes.legend(frameon=False, fontsize=9)
    return figure


CHARTS = (
    Chart(
        "epsilon",
        "ε against k, with 95% intervals clustered by state.",
        aggregates.epsilon,
        _overall,
    ),
    Chart(
        "audit",
        "What the audit's effort would leave of ε on all pairs, with 95% intervals for its sample.",
        aggregates.audited,
        _audited,
        lambda numbers: not numbers.is_empty(),
    ),
    Chart(
        "epsilon_by_bits",
        "ε against the prompt's length in bits: k times log2 of the number of tokens it may hold.",
        aggregates.epsilon_by_bits,
        _by_bits,
        lambda numbers: numbers["alphabet"].n_unique() > 1,
    ),
    Chart(
        "epsilon_by_state_length",
        "ε against k for each length of state.",
        partial(aggregates.epsilon_by_length, column="x0_ids"),
        partial(_by_length, what="state"),
        lambda numbers: set(numbers["length"]) != {"0"},
    ),
    Chart(
        "epsilon_by_target_length",
        "ε against k for each length of target.",
        partial(aggregates.epsilon_by_length, column="y_ids"),
        partial(_by_length, what="target"),
        lambda numbers: not set(numbers["length"]) <= {"1"},
    ),
    Chart(
        "log_epsilon",
        "ln ε with its least-squares line. Points where ε is 0 are left out.",
        aggregates.log_epsilon,
        _logarithm,
    ),
    *(
        Chart(
            f"k_by_base_{what}",
            f"The needed k against the target's {what} with no prompt. Crosses are misses.",
            partial(aggregates.needed_k, column=f"base_{what}"),
            partial(_needed, column=f"base_{what}"),
        )
        for what in ("loss", "rank")
    ),
    Chart(
        "prompt_tokens",
        "The 40 commonest tokens in the witnesses.",
        aggregates.prompt_tokens,
        _tokens,
    ),
    Chart(
        "epsilon_by_budget",
        "ε had each pair's search been stopped at this cost. A flat end does not show that a larger "
        "budget would find no more; 'sweeper audit' measures that.",
        aggregates.epsilon_by_budget,
        _by_budget,
    ),
)


def curve_of(run: RunResults) -> Figure:
    status = run.status()  # the rows of a large run would take far more memory
    proved = pl.lit(status["epsilon_1_lower_bound"] or None, pl.Float64)
    points = run.curve().filter(~pl.col("k").is_in(never_tried(status["untried"])))
    return _overall(
        points.with_columns(
            run=pl.lit(model_of(run, brief=True)),
            proved_at_least=pl.when(pl.col("k") == 1).then(proved),
        )
    )


def curve_png(run: RunResults) -> bytes:
    return render(curve_of(run), "png")


def reachable_png(sizes: Sequence[dict[str, Any]]) -> bytes:
    figure, (axes,) = panels(1)
    axes.plot([s["k"] for s in sizes], [s["size"] for s in sizes], color="0.5", linewidth=1)
    for exact, name in ((True, "exact"), (False, "lower bound")):
        if own := [s for s in sizes if s["exact"] == exact]:
            style = {**series(0 if exact else 2), "linestyle": "", "markersize": 7}
            axes.plot([s["k"] for s in own], [s["size"] for s in own], label=name, **style)
    axes.set(
        xlabel="prompts of at most k tokens", ylabel="next tokens within reach", ylim=(0, None)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return render(figure, "png")
