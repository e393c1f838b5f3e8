"""The intervals hold the truth at least 94% of the time, and not by being wide."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy.stats import binom, binomtest, multinomial

from sweeper.results.curves import curve
from sweeper.results.intervals import difference_interval, mean_interval, share_interval
from tests.support.helpers import thorough

STATES = [5, 25, 500]
EPSILONS = np.arange(1, 100) / 100
SIZES = {
    "equal": lambda rng, shape: np.full(shape, 75),
    "uneven": lambda rng, shape: np.ceil(rng.lognormal(1, 1.2, shape)).astype(int),
}


def chances_of_states(rng, mean, likeness, shape):
    """Each state has its own chance. `likeness` is the correlation of its rows."""
    if likeness == 1:
        return 1.0 * (rng.random(shape) < mean)
    weight = 1 / likeness - 1
    return rng.choice(rng.beta(mean * weight, (1 - mean) * weight, 200_000), shape)


def test_the_curve_is_clopper_pearsons_and_widens_for_clusters_and_failures():
    alone = pl.DataFrame({"state_id": range(100), "k": [1] * 80 + [None] * 20, "status": "done"})
    exact = binomtest(20, 100).proportion_ci()
    assert curve(alone, [1]).row(0) == pytest.approx((1, 0.2, *exact))
    _, epsilon, low, high = curve(alone.with_columns(pl.col("state_id") // 10), [1]).row(0)
    assert (epsilon, low < 0.06, high > 0.5) == (0.2, True, True)
    failed = alone.with_columns(
        status=pl.when(pl.col("k").is_null()).then(pl.lit("failed")).otherwise("status")
    )
    assert curve(failed, [1]).row(0) == pytest.approx((1, 0.2, 0, exact.high))


@pytest.mark.parametrize("states", STATES)
@pytest.mark.parametrize("targets", [1, 75], ids=["one target", "75 that are all alike"])
def test_a_share_is_covered_at_every_epsilon(states, targets):
    counts, rows = np.arange(states + 1), np.full(states, targets)
    _, low, high = np.transpose(
        [share_interval(rows * (np.arange(states) < count), rows) for count in counts]
    )
    for epsilon in EPSILONS:
        assert (
            binom.pmf(counts, states, epsilon)[(low <= epsilon) & (epsilon <= high)].sum() >= 0.95
        )
    exact = binomtest(states // 2, states).proportion_ci()
    assert (high - low)[states // 2] <= 1.1 * (exact.high - exact.low)


def test_hits_and_misses_get_mirrored_intervals():
    """So the simulation below need only go up to one half."""
    rng = np.random.default_rng(0)
    for states, epsilon in product(STATES, (0, 0.02, 0.3)):
        misses = rng.binomial(rows := SIZES["uneven"](rng, states), epsilon)
        share, low, high = share_interval(misses, rows)
        assert share_interval(rows - misses, rows) == pytest.approx((1 - share, 1 - high, 1 - low))


@pytest.mark.parametrize("states", [5, *thorough(25, 500)])
@pytest.mark.parametrize(
    ("sizes", "likeness"), [*product(SIZES, (0.02, 0.3)), ("uneven", 1)], ids=str
)
def test_a_clustered_share_is_covered(states, sizes, likeness):
    rng, shape = np.random.default_rng(0), ({5: 400, 25: 1500, 500: 2500}[states], states)
    rows = SIZES[sizes](rng, shape)
    for epsilon in (0.01, 0.03, 0.08, 0.16, 0.3, 0.5):
        misses = rng.binomial(rows, chances_of_states(rng, epsilon, likeness, shape))
        share, low, high = np.transpose(list(map(share_interval, misses, rows)))
        assert ((low <= epsilon) & (epsilon <= high)).mean() >= 0.94, epsilon
        if states == 500 or (states == 25 and epsilon >= 0.3):
            slack = {"equal": 1.25, "uneven": 1.8}[sizes] if epsilon > 0.01 else 2.5
            assert (high - low).mean() <= slack * 2 * 1.96 * share.std(), epsilon


def unclustered_difference(rises, falls, pairs):
    places = np.arange(pairs)
    return difference_interval(places < rises, places >= pairs - falls, np.ones(pairs))


@pytest.mark.parametrize("pairs", STATES)
def test_a_paired_difference_is_covered_and_agrees_with_the_exact_test(pairs):
    outcomes = np.array([(*two, pairs - sum(two)) for two in product(range(26), repeat=2)])
    outcomes = outcomes[outcomes[:, 2] >= 0]
    _, low, high = np.transpose([unclustered_difference(*two, pairs) for *two, _ in outcomes])
    rises, falls, _ = outcomes.T
    exact_p = 2 * binom.cdf(np.minimum(rises, falls), rises + falls, 0.5)
    assert (((low > 0) | (high < 0)) == (exact_p < 0.05)).all()
    # Of 500 pairs, few are discordant; otherwise any share is.
    shares = np.linspace(0, 0.02, 21) if pairs == 500 else np.linspace(0, 0.99, 34)
    for up, down in product(shares, repeat=2):
        if up + down < 1:
            holds = (low <= up - down) & (up - down <= high)
            assert multinomial.pmf(outcomes[holds], pairs, [up, down, 1 - up - down]).sum() >= 0.95


def test_a_paired_difference_is_no_wider_than_it_must_be():
    none = binomtest(0, 100).proportion_ci().high
    assert unclustered_difference(0, 0, 100) == pytest.approx((0, -none, none))
    _, low, high = unclustered_difference(60, 30, 500)
    assert high - low <= 1.1 * 2 * 1.96 * ((0.18 - 0.06**2) / 500) ** 0.5


@pytest.mark.parametrize("states", [25, *thorough(5, 500)])
@pytest.mark.parametrize(("sizes", "likeness"), [("equal", 0.3), ("uneven", 0.05), ("uneven", 1)])
@pytest.mark.parametrize(("discordant", "rising"), [(0.01, 1), (0.1, 0.8)])
def test_a_clustered_difference_is_covered(states, sizes, likeness, discordant, rising):
    rng, shape = np.random.default_rng(0), (600, states)
    rows, truth = SIZES[sizes](rng, shape), discordant * (2 * rising - 1)
    changes = rng.binomial(rows, chances_of_states(rng, discordant, likeness, shape))
    rises = changes * (rng.random(shape) < rising)  # a state's rows all change the same way
    change, low, high = np.transpose(list(map(difference_interval, rises, changes - rises, rows)))
    assert ((low <= truth) & (truth <= high)).mean() >= 0.94
    if states == 500 and discordant == 0.1:
        assert (high - low).mean() <= 1.5 * 2 * 1.96 * change.std()


@pytest.mark.parametrize("texts", STATES)
@pytest.mark.parametrize("learnt", [0.02, 0.1, 0.5])
def test_a_mean_change_is_covered_where_few_texts_change(texts, learnt):
    counts = np.arange(texts + 1)
    chances = binom.pmf(counts, texts, learnt)
    likely, truth = counts[chances > 1e-4], 12 * learnt
    _, low, high = np.transpose(
        [mean_interval(12.0 * (np.arange(texts) < count), 30) for count in likely]
    )
    assert chances[likely][(low <= truth) & (truth <= high)].sum() >= 0.94
    if texts == 500 and learnt == 0.5:
        assert (high - low).max() <= 1.2 * 2 * 1.96 * 6 / texts**0.5
