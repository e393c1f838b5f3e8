"""The bounds on heads that are taken from tiny models."""

import itertools

import numpy as np
import pytest

from bounds import (
    FirstLayer,
    certify,
)
from bounds.survey import observe
from tests.support import models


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


def test_another_architecture_is_refused(cli, tmp_path):
    done = cli("bounds", "--model", models.save_tiny(tmp_path, "gemma2"), "--x0", "the ferry")
    assert done.code == 2
    assert "This model is gemma2" in done.err
