"""What share of unreachable head outputs each test certifies."""

import argparse
from collections import defaultdict

import numpy as np

from benchmarks.common import GPT2
from bounds import FirstLayer, certify, orthogonal_test, theorem_one
from bounds.survey import load_first_layer
from sweeper.config.job import Job
from sweeper.planning.plan import make_plan

DISTANCES = (0.03, 0.3, 1, 3, 30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[GPT2, "HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--k", type=int, default=2)
    parser.add_argument("--states", type=int, default=5, help="a multiple of 5")
    options = parser.parse_args()
    print(
        "| model | distance from ŷ, in ‖ŷ‖ | targets | Theorem 1 | orthogonal | exact | published only |"
    )
    print("|" + " --- |" * 7)
    for name in options.models:
        plan = make_plan(Job.model_validate({"model": name, "pairs": {"states": options.states}}))
        layer, rng = (
            FirstLayer(load_first_layer(plan.resolved.facts.source)),
            np.random.default_rng(0),
        )
        verdicts = defaultdict(list)
        for head in range(layer.heads):
            for state in plan.rows["x0_ids"].to_list():
                lengths = [layer.controls(head, state, k) for k in range(options.k + 1)]
                output = lengths[0].row.output
                for distance in DISTANCES:
                    # Finitely many outputs can be reached, so a random point is almost surely not one.
                    step = rng.normal(size=len(output))
                    target = output + step * distance * np.linalg.norm(output) / np.linalg.norm(
                        step
                    )
                    first, second = (
                        all(test(group.row, target, group.k).unreachable for group in lengths)
                        for test in (theorem_one, orthogonal_test)
                    )
                    exact = certify(lengths, target).unreachable
                    verdict = (first, second, exact, (first or second) and not exact)
                    verdicts[str(distance)].append(verdict)
        verdicts["all"] = [verdict for group in list(verdicts.values()) for verdict in group]
        for label, group in verdicts.items():
            shares = " | ".join(f"{share:.0%}" for share in np.mean(group, axis=0)[:3])
            lost = sum(verdict[3] for verdict in group)
            print(
                f"| {name.rpartition('/')[2]} | {label} | {len(group)} | {shares} | {lost} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
