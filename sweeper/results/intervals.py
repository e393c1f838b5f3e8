"""95% intervals. Rows that share a state are not independent, so the states are the sample."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv, ndtr, stdtrit

Interval = tuple[float, float, float]
"""An estimate, then the low and the high end of its interval."""
_Floats = NDArray[np.float64]

_TAIL = 0.025
_DRAWS = 4000
# Quantiles at which a distribution is averaged, closer together in its tails, and their weights.
_EDGES = ndtr(np.linspace(-4.5, 4.5, 202))
_NODES, _WEIGHTS = (_EDGES[1:] + _EDGES[:-1]) / 2, np.diff(_EDGES) / np.ptp(_EDGES)


def share_interval(counts: ArrayLike, rows: ArrayLike) -> Interval:
    """The share of rows that are counted, given both for each state.

    It is Korn and Graubard's interval, which with one row a state is Clopper and Pearson's.
    """
    counts, rows = np.asarray(counts, np.float64), np.asarray(rows, np.float64)
    share = float(counts.sum() / rows.sum())
    size, unseen = _effective_size(counts, counts, rows), _unseen_share(rows)
    low, high = _least_share(share, size), 1 - _least_share(1 - share, size)
    return share, min(low, 1 - unseen), max(high, unseen)


def difference_interval(rises: ArrayLike, falls: ArrayLike, rows: ArrayLike) -> Interval:
    """The share of paired rows that rise less the share that fall, given all three for each state.

    It is Fay and Lumbard's melded interval, which with one row a state leaves out 0 exactly where
    McNemar's exact test rejects.
    """
    rises, falls, rows = (np.asarray(counts, np.float64) for counts in (rises, falls, rows))
    up, down = float(rises.sum() / rows.sum()), float(falls.sum() / rows.sum())
    size = _effective_size(rises - falls, rises + falls, rows)
    low, high = _least_difference(up, down, size), -_least_difference(down, up, size)
    unseen = _unseen_share(rows)
    return up - down, min(low, up - unseen), max(high, unseen - down)


def mean_interval(values: ArrayLike, bound: float) -> Interval:
    """The mean of independent values that lie within ±`bound`, by Gaffke's method.

    Student's t would not do: where a few values are far from the rest, a sample often lacks them.
    """
    distinct, counts = np.unique(np.asarray(values, np.float64), return_counts=True)
    rng = np.random.default_rng(0)
    weights, extreme = rng.gamma(counts, size=(_DRAWS, len(counts))), rng.exponential(size=_DRAWS)
    sums, totals = weights @ distinct, weights.sum(axis=1) + extreme
    low = np.quantile((sums - bound * extreme) / totals, _TAIL)
    high = np.quantile((sums + bound * extreme) / totals, 1 - _TAIL)
    return float(np.average(distinct, weights=counts)), float(low), float(high)


def _effective_size(sums: _Floats, squares: _Floats, rows: _Floats) -> float:
    """How many unrelated rows would tell as much, from each state's sum and sum of squares."""
    total, states = float(rows.sum()), len(rows)
    if states == total:
        return total
    mean, least = float(sums.sum()) / total, _even_states(rows)
    row_variance = float(squares.sum()) / total - mean**2
    if states == 1 or row_variance < 1e-12:
        return least  # nothing shows how alike a state's rows are, so assume the worst
    between = float(((sums - mean * rows) ** 2).sum()) / total * states / (states - 1)
    within = float((squares - sums**2 / rows).sum()) / (total - states)
    # The states differ too little where only small ones happen to be exceptions. So the loss is
    # also worked out from how alike the rows within a state are, and the larger one counts.
    likeness = 1 - within / row_variance
    design_effect = max(1.0, between / row_variance, 1 + (total / least - 1) * likeness)
    # With few states, the design effect is itself uncertain.
    few_states = float(stdtrit(total - 1, _TAIL) / stdtrit(max(1.0, least - 1), _TAIL)) ** 2
    size = total / design_effect
    # No allowance for that uncertainty need go beyond taking all rows of a state as alike.
    return max(size * few_states, min(size, least))


def _even_states(rows: _Floats) -> float:
    """How many states of equal size would tell as much, if all rows of a state were alike."""
    return float(rows.sum() ** 2 / (rows**2).sum())


def _unseen_share(rows: _Floats) -> float:
    """How common a kind of state can be, and still be missing from such a sample."""
    return 1 - _least_share(1, _even_states(rows))


def _least_share(share: float, size: float) -> float:
    return float(betaincinv(share * size, (1 - share) * size + 1, _TAIL)) if share else 0.0


def _least_difference(up: float, down: float, size: float) -> float:
    """The difference is the share of rows that change, times how far they lean to rising."""
    rises, falls, still = up * size, down * size, max(0.0, 1 - up - down) * size
    if not rises:
        return _least_share(1 - down, size) - 1
    is_positive = betainc(rises, falls + 1, 0.5) < _TAIL
    shape = (rises + falls, still + 1) if is_positive else (rises + falls + 1, still)
    changing = betaincinv(*shape, _NODES) if shape[1] else np.ones_like(_NODES)

    def beyond_tail(difference: float) -> float:
        leaning = (0.5 + difference / (2 * changing)).clip(0, 1)
        return float(betainc(rises, falls + 1, leaning) @ _WEIGHTS) - _TAIL

    return float(brentq(beyond_tail, 0, 1 if is_positive else -1, xtol=1e-7))
