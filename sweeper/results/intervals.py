"""95% confidence intervals. Rows that share a state are correlated, so the states are the sample.

The distributions are SciPy's. Its ready-made intervals take whole counts of independent rows, which
an effective sample size is not.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv, ndtr, stdtrit
from scipy.stats import binom

Interval = tuple[float, float, float]
"""An estimate, then the low and the high end of its interval."""
_Floats = NDArray[np.float64]

_TAIL = 0.025
_DRAWS = 4000
# Quantiles at which a distribution is averaged, closer together in its tails, and their weights.
_EDGES = ndtr(np.linspace(-4.5, 4.5, 202))
_NODES, _WEIGHTS = (_EDGES[1:] + _EDGES[:-1]) / 2, np.diff(_EDGES) / np.ptp(_EDGES)


def share_interval(counts: ArrayLike, rows: ArrayLike) -> Interval:
    """Estimate the share of rows that are counted, given both numbers for each state.

    It is Korn and Graubard's interval, which with one row a state is Clopper and Pearson's.
    """
    counts, rows = np.asarray(counts, np.float64), np.asarray(rows, np.float64)
    share = float(counts.sum() / rows.sum())
    size, unseen = _estimate_sample_size(counts, counts, rows), _bound_unseen_share(rows)
    low, high = _bound_share_below(share, size), 1 - _bound_share_below(1 - share, size)
    return share, min(low, 1 - unseen), max(high, unseen)


def difference_interval(rises: ArrayLike, falls: ArrayLike, rows: ArrayLike) -> Interval:
    """Estimate the share of paired rows that rise less the share that fall, from each state's counts.

    It is Fay and Lumbard's melded interval, which with one row a state leaves out 0 exactly where
    McNemar's exact test rejects.
    """
    rises, falls, rows = (np.asarray(counts, np.float64) for counts in (rises, falls, rows))
    up, down = float(rises.sum() / rows.sum()), float(falls.sum() / rows.sum())
    size = _estimate_sample_size(rises - falls, rises + falls, rows)
    low, high = _bound_difference_below(up, down, size), -_bound_difference_below(down, up, size)
    unseen = _bound_unseen_share(rows)
    return up - down, min(low, up - unseen), max(high, unseen - down)


def compute_paired_p(leads: ArrayLike) -> float:
    """The exact two-sided p of no difference, from each state's rises less its falls.

    Each state's sign is taken to be a coin's toss. With one row a state, that is McNemar's test.
    """
    leads = np.asarray(leads, np.int64)
    sizes, counts = np.unique(np.abs(leads[leads != 0]), return_counts=True)
    chances = np.ones(1)  # of each sum of the sizes that come out positive
    for size, count in zip(sizes, counts, strict=True):
        spaced = np.zeros(size * count + 1)
        spaced[::size] = binom.pmf(np.arange(count + 1), count, 0.5)
        chances = np.convolve(chances, spaced)
    sums = 2 * np.arange(len(chances)) - (len(chances) - 1)
    return min(1.0, float(chances[np.abs(sums) >= abs(leads.sum())].sum()))


def mean_interval(values: ArrayLike, bound: float) -> Interval:
    """Estimate the mean of independent values that lie within ±`bound`, by Gaffke's method.

    Student's t would not do: where a few values are far from the rest, a sample often lacks them.
    """
    distinct, counts = np.unique(np.asarray(values, np.float64), return_counts=True)
    rng = np.random.default_rng(0)
    weights, extreme = rng.gamma(counts, size=(_DRAWS, len(counts))), rng.exponential(size=_DRAWS)
    sums, totals = weights @ distinct, weights.sum(axis=1) + extreme
    low = np.quantile((sums - bound * extreme) / totals, _TAIL)
    high = np.quantile((sums + bound * extreme) / totals, 1 - _TAIL)
    return float(np.average(distinct, weights=counts)), float(low), float(high)


def _estimate_sample_size(sums: _Floats, squares: _Floats, rows: _Floats) -> float:
    """Estimate the effective sample size, from each state's sum and sum of squares."""
    total, states = float(rows.sum()), len(rows)
    if states == total:
        return total
    mean, min_size = float(sums.sum()) / total, _count_effective_states(rows)
    row_variance = float(squares.sum()) / total - mean**2
    if states == 1 or row_variance < 1e-12:
        return min_size  # nothing shows how alike a state's rows are, so assume the worst
    between = float(((sums - mean * rows) ** 2).sum()) / total * states / (states - 1)
    within = float((squares - sums**2 / rows).sum()) / (total - states)
    # The states differ too little where only small ones happen to be exceptions. So the loss is
    # also worked out from how alike the rows within a state are, and the larger one counts.
    correlation = 1 - within / row_variance
    design_effect = max(1.0, between / row_variance, 1 + (total / min_size - 1) * correlation)
    # With few states, the design effect is itself uncertain.
    few_states = float(stdtrit(total - 1, _TAIL) / stdtrit(max(1.0, min_size - 1), _TAIL)) ** 2
    size = total / design_effect
    # No allowance for that uncertainty need go beyond taking all rows of a state as alike.
    return max(size * few_states, min(size, min_size))


def _count_effective_states(rows: _Floats) -> float:
    """Compute Kish's effective number of states: the size if all rows of a state were alike."""
    return float(rows.sum() ** 2 / (rows**2).sum())


def _bound_unseen_share(rows: _Floats) -> float:
    """Bound how common a kind of state can be, and still be missing from such a sample."""
    return 1 - _bound_share_below(1, _count_effective_states(rows))


def _bound_share_below(share: float, size: float) -> float:
    """Compute Clopper and Pearson's lower limit, for a size that need not be whole."""
    return float(betaincinv(share * size, (1 - share) * size + 1, _TAIL)) if share else 0.0


def _bound_difference_below(up: float, down: float, size: float) -> float:
    """Compute the melded lower limit: the share of rows that change, times their lean to rising."""
    rises, falls, unchanged = up * size, down * size, max(0.0, 1 - up - down) * size
    if not rises:
        return _bound_share_below(1 - down, size) - 1
    is_positive = betainc(rises, falls + 1, 0.5) < _TAIL
    shape = (rises + falls, unchanged + 1) if is_positive else (rises + falls + 1, unchanged)
    changing = betaincinv(*shape, _NODES) if shape[1] else np.ones_like(_NODES)

    def beyond_tail(difference: float) -> float:
        leaning = (0.5 + difference / (2 * changing)).clip(0, 1)
        return float(betainc(rises, falls + 1, leaning) @ _WEIGHTS) - _TAIL

    return float(brentq(beyond_tail, 0, 1 if is_positive else -1, xtol=1e-7))
