"""The host's benchmark runs, and its thin batches make the calls that the real ones do."""

import numpy as np
import pytest

from benchmarks import host
from sweeper.core.problem import Alphabet, Problem
from sweeper.engines.packed.packing import pack


def test_it_prints_a_row_for_each_case(monkeypatch, capsys):
    monkeypatch.setattr(host, "CASES", {3: (3, 300), 1: (1, 300)})
    monkeypatch.setattr(host, "LAYERS", 2)
    monkeypatch.setattr(host.torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr("sys.argv", ["host"])
    host.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["3", "1"]
    assert all(0 < int(tokens) <= 300 * int(pairs) for pairs, tokens, *_ in rows)


@pytest.mark.parametrize("states", [(8,), (8, 9, 10), (8, 10, 16, 22, 32, 70)])
def test_a_thin_batch_has_as_many_groups_of_lengths_and_few_tokens(states):
    alphabet, prompts = Alphabet(np.arange(9)), np.arange(6).reshape(3, 2)
    batch = [(Problem((1,), (2,) * length, (3,), alphabet), prompts) for length in states]
    real, thin = pack(batch), pack(host.thin_out("score", batch))
    assert len(thin.by_length[0]) == len(real.by_length[0])
    assert len(thin.ids) < len(real.ids) / 10
