"""Reach against cost, for the searches that `benchmarks.search` compares."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.common import reach
from sweeper.report.style import panels, render, series

PLOTTED = (2, 4, 10)


@dataclass(frozen=True)
class Result:
    """One search on all the rows. Tokens and seconds are the means for a pair."""

    search: str
    variant: str
    ks: list[int | None]
    tokens: float
    seconds: float | None = None
    spelt: float | None = None
    """The share of the witnesses with k ≥ 1 that spell the target."""
    only_k: int | None = None
    """Set for a search that tries a single length."""


def reach_against_cost(results: Sequence[Result]) -> bytes:
    figure, axes = panels(len(PLOTTED), size=(3.2, 3.4), across=len(PLOTTED))
    searches = list(dict.fromkeys(result.search for result in results))
    for panel, k in zip(axes, PLOTTED, strict=True):
        for index, search in enumerate(searches):
            shown = [r for r in results if r.search == search and r.only_k in (None, k)]
            points = sorted((result.tokens, *reach(result.ks, [k])) for result in shown)
            style = {**series(index), "markersize": 6}
            panel.plot(*zip(*points, strict=True), label=search, **style)
        panel.set(xscale="log", ylim=(0, 104), title=f"k ≤ {k}", xlabel="model tokens a pair")
    axes[0].set_ylabel(f"% of {len(results[0].ks)} pairs reached")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return render(figure, "png")
