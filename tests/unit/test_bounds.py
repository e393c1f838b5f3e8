"""The certificates for one attention head, on heads made of random numbers."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bounds import (
    Controls,
    certify,
    orthogonal_test,
    plain_row,
    split_output,
    theorem_one,
)

SCALE = st.floats(-3, 3).map(lambda power: 10**power)
HEADS = st.tuples(st.integers(0, 10**6), SCALE, SCALE, SCALE)


def random_head(seed, attention, value, rows):
    """Weights, a state, a vocabulary of four rows, and the controls for 0 to 3 of them."""
    rng = np.random.default_rng(seed)
    wq, wk, wv = rng.normal(size=(3, 4, 3)) * np.array([attention, 1, value])[:, None, None]
    state, vocabulary = (
        rng.normal(size=(3, 4)) * rows,
        rng.normal(size=(4, 4)) * rows * rng.uniform(0.01, 2),
    )
    row = plain_row(wq, wk, wv, state, np.linalg.norm(vocabulary, axis=1).max())
    scores = vocabulary @ wk @ (state[-1] @ wq) / math.sqrt(3)
    lengths = [Controls(row, np.tile(scores, (k, 1)), [vocabulary @ wv] * k) for k in range(4)]
    outputs = {
        prompt: sum(split_output(wq, wk, wv, vocabulary[list(prompt)], state))[-1]
        for k in range(4)
        for prompt in itertools.combinations_with_replacement(range(4), k)  # here order is nothing
    }
    return row, lengths, outputs, rng


@given(HEADS)
def test_theorem_one_never_excludes_a_real_output(head):
    row, _, outputs, _ = random_head(*head)
    for prompt, output in outputs.items():
        certificate = theorem_one(row, output, len(prompt))
        assert not certificate.unreachable
        assert certificate.largest_k is None or certificate.largest_k < len(prompt)
    far = -row.output / np.linalg.norm(row.output) * 2 * row.value_bound
    assert theorem_one(row, far, 3).unreachable
    assert theorem_one(row, far, 3).largest_k == math.inf


@given(HEADS)
def test_the_orthogonal_test_never_excludes_a_real_output(head):
    row, _, outputs, rng = random_head(*head)
    for prompt, output in outputs.items():
        assert not orthogonal_test(row, output, len(prompt)).unreachable
    assert orthogonal_test(row, rng.normal(size=3), 0).unreachable


@given(HEADS)
def test_exact_bounds_hold_for_every_prompt_and_are_tight(head):
    row, lengths, outputs, rng = random_head(*head)
    size = max(np.abs(values).max() for values in (row.output, lengths[1].values[0]))
    direction = rng.normal(size=3)
    direction /= np.linalg.norm(direction)
    for controls in lengths:
        of_length = np.array(
            [output for prompt, output in outputs.items() if len(prompt) == controls.k]
        )
        assert np.linalg.norm(of_length - row.output, axis=1).max() <= controls.radius()[0]
        assert 0 <= controls.support(direction)[0] - (of_length @ direction).max() <= 1e-6 * size
        assert controls.max_attention()[0] <= row.attention_bound(controls.k) * (1 + 1e-9)
        assert all(controls.separate(output, steps=5)[0] <= 0 for output in of_length[::3])
    assert certify(lengths, row.output + direction * 5 * size).unreachable


@given(HEADS)
def test_the_exact_test_certifies_all_that_the_published_ones_do(head):
    row, lengths, _, rng = random_head(*head)
    targets = [
        *rng.normal(size=(6, 3)) * row.value_bound,
        -row.output * 2 * row.value_bound / np.linalg.norm(row.output),
    ]
    published = [
        t
        for t in targets
        if theorem_one(row, t, 3).unreachable or orthogonal_test(row, t, 3).unreachable
    ]
    assert published
    assert all(certify(lengths, target).unreachable for target in published)


def test_the_search_for_a_direction_finds_a_thin_gap():
    row = plain_row([[0, 0]] * 2, [[0, 0]] * 2, np.eye(2), [[0, 0]], 20)
    controls = Controls(row, np.zeros((1, 2)), [np.array([[20.0, 2], [-2, 2]])])
    assert controls.separate([8, 0.99], steps=0)[0] <= 0
    assert controls.separate([8, 0.99])[0] > 0
    assert controls.separate([8, 1.0])[0] <= 0


@pytest.mark.parametrize(
    ("test", "target"), [(theorem_one, [-0.001, 0.0]), (orthogonal_test, [0.0, 1.0])]
)
def test_the_largest_k_is_where_the_verdict_turns(test, target):
    row = plain_row(0.01 * np.eye(2), np.eye(2), np.eye(2), [[3.0, 0.0]] * 5, control_norm=0.2)
    largest = test(row, target, 1).largest_k
    assert 10 < largest < 100
    assert test(row, target, largest).unreachable
    assert test(row, target, largest + 1).slack <= 0 < test(row, target, largest).slack


@pytest.mark.parametrize(
    ("wv", "reached", "printed"), [(1, -0.0397, np.less_equal), (10, -0.397, np.greater)]
)
def test_counterexamples_to_the_printed_theorem(wv, reached, printed):
    """The print has ≤ for >, and σq for σv. Either slip alone excludes an output that is reached."""
    output = sum(split_output([[1]], [[1]], [[wv]], [[-1]] * 8, [[1]]))[-1]
    row = plain_row([[1]], [[1]], [[wv]], [[1]], control_norm=1)
    assert output[0] == pytest.approx(reached, rel=2e-3)
    sigma_q, share = 1, 1 - row.attention_bound(8)
    assert output @ row.output <= 0
    assert printed(np.linalg.norm(output - share * row.output), sigma_q)
    assert not theorem_one(row, output, 8).unreachable
