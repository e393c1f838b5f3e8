"""Whether an audit of a sample predicts the curve of all pairs at the larger budget."""

import tempfile
from pathlib import Path

from actors.executor import RayExecutor
from benchmarks.common import (
    LENGTHS,
    pairs_for,
    print_header,
    print_row,
    published_rows,
    sweep,
    table_parser,
)
from sweeper.experiments.audit import AuditExperiment
from sweeper.experiments.base import run_experiment


def main() -> None:
    parser = table_parser(__doc__, rows=150)
    parser.add_argument("--budget", type=int, default=2000)
    parser.add_argument("--sample", type=int, default=30)
    parser.add_argument("--factor", type=int, default=10)
    options = parser.parse_args()
    rows = pairs_for(options.model, published_rows(options.table, options.rows, options.seed))
    with tempfile.TemporaryDirectory() as scratch, RayExecutor() as executor:
        rows["x0_ids", "y_ids"].write_parquet(file := Path(scratch) / "pairs.parquet")
        job = {"model": options.model, "bos": False, "pairs": file}
        first, full = (
            sweep(job, {"budget": budget, "out": f"{scratch}/{budget}"}, executor)
            for budget in (options.budget, options.budget * options.factor)
        )
        findings = run_experiment(
            AuditExperiment(first, options.sample, options.factor, {}), executor
        )
        points = [point for point in findings["curve"] if point["k"] in LENGTHS]
        lines = {
            "the run": (points, "epsilon", first.status()["model_tokens"]),
            "the audit's estimate": (points, "audited", findings["model_tokens"]),
            "its interval, from": (points, "high", None),
            "its interval, to": (points, "low", None),
            "a new run at the larger budget": (
                [point for point in full.status()["curve"] if point["k"] in LENGTHS],
                "epsilon",
                full.status()["model_tokens"],
            ),
        }
    print_header("model tokens")
    for name, (curve, key, tokens) in lines.items():
        print_row(
            name, [100 * (1 - point[key]) for point in curve], f"{tokens:,}" if tokens else ""
        )


if __name__ == "__main__":
    main()
