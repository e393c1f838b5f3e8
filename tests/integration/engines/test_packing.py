"""A packed row holds every sequence of a batch, and no beginning of a request's prompts twice."""

import numpy as np
import pytest

from sweeper.core.problem import Problem
from sweeper.engines.packed.packing import pack
from tests.integration.engines.support import ALPHABET


def draw_request(rng):
    """From three tokens, so that prompts, prefixes and targets often begin alike."""

    def draw(least, most):
        return tuple(rng.integers(3, size=rng.integers(least, most + 1)).tolist())

    k, others = rng.integers(5), tuple(draw(1, 3) for _ in range(rng.integers(3)))
    problem = Problem(draw(0, 2), draw(int(k == 0), 3), draw(1, 3), ALPHABET, others=others)
    return problem, rng.integers(3, size=(rng.integers(1, 7), k))


@pytest.mark.parametrize("seed", range(40))
def test_the_row_spells_each_sequence_and_shares_only_within_a_request(seed):
    rng = np.random.default_rng(seed)
    batch = [draw_request(rng) for _ in range(rng.integers(1, 6))]
    packing = pack(batch)
    cached = [token for prefix in packing.prefixes for token in prefix]
    paths, targets = iter(np.split(packing.paths, packing.starts[1:])), iter(packing.target_rows)
    meanings, size = {}, 0
    for request, (problem, prompts) in enumerate(batch):
        start, k, rows = len(problem.before), prompts.shape[1], prompts.tolist()
        size += len({tuple(row[: n + 1]) for row in rows for n in range(k)})
        size += len(rows) * len(problem.tail)
        for prompt, prompt_places in zip(rows, packing.prompt_rows[request], strict=True):
            for sequence in problem.sequences(prompt):
                path = next(paths)
                assert [packing.ids[at] if at >= 0 else cached[~at] for at in path] == sequence
                assert path[start : start + k].tolist() == prompt_places.tolist()
                for position, place in enumerate(path[start:], start):
                    meaning = request, sequence[: position + 1]
                    assert meanings.setdefault(place, meaning) == meaning
                    assert packing.positions[place] == position
            for node in problem.tree.nodes:
                said = [*problem.before, *prompt, *problem.after, *node]
                assert meanings[next(targets)] == (request, said)
    assert len(packing.ids) == len(meanings) == size
    assert next(paths, None) is None and next(targets, None) is None
