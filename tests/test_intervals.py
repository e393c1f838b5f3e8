import numpy as np
import polars as pl
import pytest

from sweeper.results.curves import curve, share_interval


def test_intervals_are_wilsons_and_widen_for_clusters_and_failures():
    alone = pl.DataFrame({"state_id": range(100), "k": [1] * 80 + [None] * 20, "status": "done"})
    assert curve(alone, [1]).row(0) == pytest.approx((1, 0.2, 0.1334, 0.2888), abs=1e-4)
    _, epsilon, low, high = curve(alone.with_columns(pl.col("state_id") // 10), [1]).row(0)
    assert (epsilon, low < 0.06, high > 0.5) == (0.2, True, True)
    failed = alone.with_columns(
        status=pl.when(pl.col("k").is_null()).then(pl.lit("failed")).otherwise("status")
    )
    assert curve(failed, [1]).row(0) == pytest.approx((1, 0.2, 0, 0.2888), abs=1e-4)


@pytest.mark.parametrize("states", [5, 25, 500])
@pytest.mark.parametrize("epsilon", [0.03, 0.12, 0.5])
@pytest.mark.parametrize(("rows", "alike"), [(1, 0.5), (75, 0.05), (75, 0.5), ("uneven", 0.2)])
def test_the_intervals_cover(states, epsilon, rows, alike):
    """Each state has its own share of misses. `alike` is the correlation of its rows."""
    rng, trials, weight = np.random.default_rng(0), 600, 1 / alike - 1
    covered, widths, errors = 0, [], []
    for _ in range(trials):
        sizes = rng.integers(1, 30, states) if rows == "uneven" else np.full(states, rows)
        misses = rng.binomial(sizes, rng.beta(epsilon * weight, (1 - epsilon) * weight, states))
        share, low, high = share_interval(pl.Series(misses), pl.Series(sizes))
        covered += low <= epsilon <= high
        widths.append(high - low)
        errors.append(share - epsilon)
    # Wilson's known dip, which docs/results.md states: one miss in so few rows overshoots ε.
    expected = (1 - epsilon) ** states if (states, epsilon, rows) == (5, 0.03, 1) else 0.95
    assert covered / trials >= expected - 3 * (expected * (1 - expected) / trials) ** 0.5
    if states == 500:  # nor do they cover by being wide
        assert np.mean(widths) <= 1.2 * 2 * 1.96 * np.std(errors)
