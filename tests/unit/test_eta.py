from itertools import pairwise

import numpy as np
import pytest

from sweeper.execution.eta import EtaEstimator


def estimates(costs, open_at_once, rate=1000):
    """Pairs share the rate evenly. Gives each second's estimate, and the true time left."""
    eta, left, said = EtaEstimator(), np.array(costs, dtype=float), []
    while len(left):
        left[:open_at_once] -= rate / len(left[:open_at_once])
        left = left[left > 0]
        eta.update(len(said), len(left), rate * (len(said) + 1))
        said.append(eta.seconds_left)
    return [
        (estimate, len(said) - second)
        for second, estimate in enumerate(said)
        if estimate is not None
    ]


@pytest.mark.parametrize("seed", range(5))
def test_a_burst_of_easy_pairs_and_a_few_hard_ones_make_no_jump(seed):
    costs = [1] * 10 + list(np.random.default_rng(seed).lognormal(7.5, 1.3, 30))
    said = estimates(costs, 40)
    assert said[0][0] > said[0][1] / 6
    assert all(abs(now - last) <= 2 + last / 20 for (last, _), (now, _) in pairwise(said))


def test_a_long_run_is_foretold_from_its_first_tenth():
    said = estimates(np.random.default_rng(0).lognormal(6, 1, 5000), 48)
    estimate, truth = said[len(said) // 10]
    assert estimate == pytest.approx(truth, rel=0.15)
