"""Plots the bounds against k, in a small panel for each head."""

from typing import Any

from sweeper.report.style import panels, render, series

_LINES = (
    ("attention: the paper's bound", "paper_attention"),
    ("attention: exact bound", "max_control_attention"),
    ("attention: attained", "attained_attention"),
    ("radius: exact bound", "radius"),
    ("radius: attained", "attained_radius"),
)


def bounds_png(result: dict[str, Any]) -> bytes:
    heads = len(result["heads"])
    figure, axes = panels(heads, size=(2.9, 2.1), across=4 if heads <= 16 else 8)
    for head, panel in enumerate(axes):
        rows = [row for row in result["by_length"] if row["head"] == head]
        lengths = [row["k"] for row in rows]
        for index, (name, key) in enumerate(_LINES):
            # Radii differ a hundredfold between heads, so each is drawn as a share of the paper's.
            shown = [
                row[key] / (row["paper_radius"] or 1) if "radius" in key else row[key]
                for row in rows
            ]
            style: dict[str, Any] = series(index) | (
                {"linestyle": "", "marker": "x", "markersize": 7} if index == 2 else {}
            )
            panel.plot(lengths, shown, label=name, **style)
        panel.set(yscale="log", xticks=lengths, title=f"head {head}")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.supxlabel("prompt length k")
    figure.supylabel("share of attention; radius as a share of the paper's bound")
    return render(figure, "png")
