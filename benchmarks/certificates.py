"""Measures the share of unreachable head outputs that each test certifies."""

import argparse
from collections.abc import Iterator

import numpy as np

from benchmarks.common import GPT2, print_header, print_row
from bounds import FirstLayer, certify, orthogonal_test, theorem_one
from bounds.survey import load_first_layer
from sweeper.config.job_file import load_job
from sweeper.planning.planner import make_plan

DISTANCES = (0.03, 0.3, 1, 3, 30)
"""From the unprompted output, as multiples of its norm."""
TESTS = ("Theorem 1", "the orthogonal component", "vocabulary-exact")


def certify_random_targets(model: str, states: int, k: int) -> Iterator[list[bool]]:
    """Yield the verdicts of `TESTS` on one target for each head, state and distance, in that order."""
    plan = make_plan(load_job({"model": model, "pairs": {"states": states}}))
    layer, rng = FirstLayer(load_first_layer(plan.resolved.facts.source)), np.random.default_rng(0)
    for head in range(layer.heads):
        for state in plan.rows["x0_ids"].to_list():
            controls = [layer.controls(head, state, length) for length in range(k + 1)]
            output = controls[0].row.output
            for distance in DISTANCES:
                # Finitely many outputs can be reached, so a random point is almost surely not one.
                step = rng.normal(size=len(output))
                target = output + step * distance * np.linalg.norm(output) / np.linalg.norm(step)
                published = [
                    all(test(group.row, target, group.k).unreachable for group in controls)
                    for test in (theorem_one, orthogonal_test)
                ]
                yield [*published, certify(controls, target).unreachable]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[GPT2, "HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--k", type=int, default=2)
    parser.add_argument("--states", type=int, default=5, help="a multiple of 5")
    options = parser.parse_args()
    print_header("% certified at a distance, in ‖ŷ‖, of", *DISTANCES, "all", "targets")
    for model in options.models:
        verdicts = list(certify_random_targets(model, options.states, options.k))
        shares = np.reshape(verdicts, (-1, len(DISTANCES), len(TESTS))).mean(axis=0)
        for test, by_distance in zip(TESTS, shares.T, strict=True):
            cells = [f"{100 * share:.0f}" for share in (*by_distance, by_distance.mean())]
            print_row(f"{test}, {model.rpartition('/')[2]}", *cells, len(verdicts))


if __name__ == "__main__":
    main()
