import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bounds import (
    Controls,
    FirstLayer,
    certify,
    orthogonal_test,
    plain_row,
    split_output,
    theorem_one,
)
from bounds.survey import observe
from tests.support import models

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


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ("gpt2", "llama", "neox", "falcon-7b", "falcon-40b")),
        ("falcon-7b", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ],
)
def test_an_extracted_head_reproduces_the_models_own_attention(name, changes):
    model = models.tiny_model(name, **changes)
    model.set_attn_implementation("eager")
    layer, lead, prompt, state = FirstLayer(model), [0], [17, 250, 3], [40, 41, 42, 43]
    attention, outputs = observe(model, lead + prompt + state)
    for head, row in itertools.product(range(layer.heads), (1, -1)):
        controls, place = layer.controls(head, state, 3, row, lead), range(4, 8)[row]
        assert controls.output(prompt) == pytest.approx(outputs[place, head], abs=1e-4)
        assert layer.output(head, lead + prompt + state, place) == pytest.approx(
            outputs[place, head], abs=1e-4
        )
        assert attention[head, place, 1:4].sum() <= controls.max_attention()[0] + 1e-6
        assert controls.scores.max() <= controls.row.alpha
        assert np.linalg.norm(controls.values, axis=2).max() <= controls.row.value_bound


def test_every_prompt_of_a_tiny_vocabulary_stays_within_the_bounds():
    model = models.tiny_model(rows=6)
    model.set_attn_implementation("eager")
    layer, state = FirstLayer(model), [1, 4, 2]
    lengths = [layer.controls(2, state, k) for k in range(3)]
    drawn = []
    for prompt in itertools.product(range(6), repeat=2):
        drawn.append(observe(model, [*prompt, *state])[0][2, -1, :2].sum())
        output = layer.output(2, [*prompt, *state])
        assert not certify(lengths, output).unreachable
        assert np.linalg.norm(output - lengths[2].row.output) <= lengths[2].radius()[0]
    assert max(drawn) == pytest.approx(lengths[2].max_attention()[0], abs=1e-5)
    assert certify(lengths, output + 0.5).unreachable


def test_the_command_matches_the_twelve_known_figures_for_gpt2(cli, tmp_path):
    state = " take advantage of saints ' days and other"
    done = cli(
        "bounds", "--model", models.GPT2, "--x0", state, "--json", "--plot", tmp_path / "b.png"
    )
    heads = json.loads(done.out)["heads"]
    known = [
        0.8018,
        0.5174,
        0.6256,
        0.1288,
        0.3313,
        0.8613,
        0.8383,
        0.1804,
        0.3584,
        0.5435,
        0.5181,
        0.5609,
    ]
    assert [head["max_control_attention"] for head in heads] == pytest.approx(known, abs=1e-4)
    assert [head["attained_attention"] for head in heads] == pytest.approx(known, abs=1e-4)
    assert all(
        head["paper_vacuous"] and head["attained_radius"] <= head["radius"] for head in heads
    )
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_another_architecture_is_refused(cli, tmp_path):
    done = cli("bounds", "--model", models.save_tiny(tmp_path, "gemma2"), "--x0", "the ferry")
    assert done.code == 2
    assert "This model is gemma2" in done.err
