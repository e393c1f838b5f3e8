"""The report's part on what a model knows by heart."""

from collections.abc import Iterator, Sequence

import polars as pl
from matplotlib.figure import Figure

from sweeper.core.text import visible
from sweeper.report.section import Cells, Exhibit, Section
from sweeper.report.style import label, panels, series
from sweeper.report.sums import Subject, stacked, titled
from sweeper.results.compression import (
    RATIO,
    compression_in_words,
    control_rows,
    mean_with_interval,
    measures_compression,
)

_TEXTS_SHOWN = 100


def sections(subjects: Sequence[Subject]) -> Iterator[Section]:
    own = [one for one in subjects if measures_compression(one.run) and one.rows.height]
    if not own:
        return
    ratios = stacked(own, _ratios)
    lines = [
        f"{one.title}: {line}" if own[1:] else line
        for one in own
        for line in compression_in_words(one.run, one.rows)
    ]
    caption = "Each text's compression ratio. Above the line, a prompt is shorter than its text."
    shown = titled(ratios, own)
    figure = Exhibit("compression", ratios, _by_length(shown), caption)
    yield Section("What the model knows by heart", lines, [_highest(shown)], [figure])
    changes = [_text_by_text(own[0], other) for other in own[1:]]
    if changes := [frame for frame in changes if frame.height]:
        caption = "Each point is one text. Below the diagonal, it compresses less than at first."
        each = [titled(frame, own) for frame in changes]
        figure = Exhibit("compression_by_text", pl.concat(changes), _against(each), caption)
        yield Section("Text by text", list(map(_change_in_words, each)), [], [figure])


def _ratios(subject: Subject) -> pl.DataFrame:
    parts = {"text": subject.rows, "control": control_rows(subject.run)}
    tokens = pl.col("y_ids").list.len()
    return pl.concat(
        rows.select("row", "y", "k", "prompt", kind=pl.lit(kind), tokens=tokens, ratio=RATIO)
        for kind, rows in parts.items()
        if rows is not None
    )


def _highest(ratios: pl.DataFrame) -> Cells:
    best = ratios.sort("ratio", descending=True, maintain_order=True).head(_TEXTS_SHOWN)
    rows = [
        [
            one["run"],
            f"{one['ratio']:.2f}",
            str(one["tokens"]),
            "not found" if one["k"] is None else str(one["k"]),
            "(control) " * (one["kind"] == "control") + visible(one["y"], spaces=False),
            visible(one["prompt"] or ""),
        ]
        for one in best.to_dicts()
    ]
    table = [["run", "ratio", "tokens", "k", "text", "prompt"], *rows]
    return table if ratios["run"].n_unique() > 1 else [row[1:] for row in table]


def _by_length(ratios: pl.DataFrame) -> Figure:
    runs = ratios.partition_by("run")
    figure, axes = panels(len(runs), share="xy")
    for panel, run in zip(axes, runs, strict=True):
        for index, (kind, name) in enumerate((("text", "texts"), ("control", "random tokens")), 1):
            if (own := run.filter(kind=kind)).height:
                style = {**series(index), "linestyle": "", "alpha": 0.7}
                panel.plot(own["tokens"], own["ratio"], label=name, **style)
        panel.axhline(1, color="0.4", linewidth=0.8)
        panel.set(
            xlabel="tokens in the text",
            ylabel="compression ratio",
            ylim=(-0.05, _top(ratios["ratio"])),
        )
        panel.set_title(label(run["run"][0]), fontsize=10)
        panel.legend(frameon=False, fontsize=9)
    return figure


def _text_by_text(first: Subject, other: Subject) -> pl.DataFrame:
    # Text that ends inside a character cannot be told from other such text.
    left, right = (
        one.rows.filter(pl.col("status") != "failed", ~pl.col("y").str.contains("\ufffd"))
        .select("y", "k", ratio=RATIO)
        .unique("y", keep="first", maintain_order=True)
        for one in (first, other)
    )
    both = right.join(left, on="y", suffix="_at_first", maintain_order="left")
    return both.select(
        pl.lit(other.name).alias("run"),
        pl.lit(first.name).alias("against"),
        pl.all(),
        change=pl.col("ratio") - pl.col("ratio_at_first"),
    )


def _change_in_words(both: pl.DataFrame) -> str:
    now, before, change = both["ratio"] > 1, both["ratio_at_first"] > 1, both["change"]
    mean = mean_with_interval(change)
    interval = (
        "" if mean["low"] is None else " (95% interval {low:+.2f} to {high:+.2f})".format(**mean)
    )
    return (
        f"From {both['against'][0]} to {both['run'][0]}, on the {both.height:,} texts that both have "
        f"finished, the mean ratio changes by {mean['mean']:+.2f}{interval}. {(now & ~before).sum():,} "
        f"compress only in the second, and {(before & ~now).sum():,} only in the first."
    )


def _against(changes: Sequence[pl.DataFrame]) -> Figure:
    figure, axes = panels(len(changes), size=(4.5, 4.5), share="xy")
    every = pl.concat(changes)
    span = (-0.05, _top(pl.concat([every["ratio"], every["ratio_at_first"]])))
    for panel, both in zip(axes, changes, strict=True):
        panel.plot(span, span, color="0.4", linewidth=0.8)
        panel.plot(
            both["ratio_at_first"], both["ratio"], **{**series(1), "linestyle": "", "alpha": 0.7}
        )
        panel.set(xlim=span, ylim=span, xlabel=f"ratio in {label(both['against'][0])}")
        panel.set_ylabel(f"ratio in {label(both['run'][0])}")
    return figure


def _top(ratios: pl.Series) -> float:
    return 1.1 * max(1.0, float(ratios.to_numpy().max()))
