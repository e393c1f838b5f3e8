"""An audit's sample, and the curve and interval that it gives."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import hypergeom

from sweeper.results.audit import could_get_shorter, draw_sample, estimate_audited_curve
from tests.support.helpers import thorough


@pytest.mark.parametrize(
    ("size", "drawn", "chance"), [(60, 10, 0.5), *thorough((3000, 50, 0.3), (400, 25, 0.04))]
)
def test_the_interval_covers_and_the_estimate_is_centred(size, drawn, chance):
    rng, lengths = np.random.default_rng(size), [1, 2, 4]
    known = rng.choice([0, 1, 2, 3, 4, 6, 11], size)
    audited_k = np.where(rng.random(size) < chance, known - rng.integers(1, 8, size), 11).clip(
        min=1
    )
    rows = pl.DataFrame({"k": known, "found": audited_k}).select(
        pl.all().replace(11, None), proved_unreachable_k1=False
    )
    truth = np.array([(np.minimum(known, audited_k) > k).mean() for k in lengths])
    candidates = rows.filter(could_get_shorter())
    curves = [
        estimate_audited_curve(rows, draw_sample(rows, drawn, seed), lengths) for seed in range(120)
    ]
    estimate, low, high = (
        np.array([c[name] for c in curves]) for name in ("audited", "low", "high")
    )
    assert ((low <= truth) & (truth <= high)).mean(0).min() >= 0.93
    assert (abs(estimate.mean(0) - truth) < 4 * estimate.std(0) / 120**0.5 + 1e-3).all()
    assert (high - low).mean() < 0.45
    whole = estimate_audited_curve(rows, candidates, lengths)
    assert whole["low"].to_list() == whole["high"].to_list() == pytest.approx(truth)


@pytest.mark.parametrize(("size", "drawn"), [(5, 2), (25, 10), (500, 25)])
def test_the_interval_covers_however_many_misses_could_be_reached(size, drawn):
    rows = pl.select(k=pl.repeat(None, size, dtype=pl.Int32), proved_unreachable_k1=False)
    samples = (
        rows.head(drawn).with_columns(found=pl.when(pl.int_range(drawn) < hits).then(1))
        for hits in range(drawn + 1)
    )
    low, high = pl.concat(estimate_audited_curve(rows, sample, [1]) for sample in samples)[
        "low", "high"
    ]
    for reachable in range(size + 1):
        chances = hypergeom.pmf(range(drawn + 1), size, reachable, drawn)
        epsilon = (size - reachable) / size
        assert chances[((low < epsilon + 1e-9) & (high > epsilon - 1e-9)).to_numpy()].sum() >= 0.95


def test_a_few_misses_among_many_witnesses_are_all_drawn():
    rows = pl.DataFrame({"k": [None] * 10 + [3] * 990, "found": 5, "proved_unreachable_k1": False})
    assert (sample := draw_sample(rows, 50, 0)).height == 50
    assert estimate_audited_curve(rows, sample, [10]).row(0) == (10, 0.01, 0, 0, 0)
