"""How far each goal is reached, on states of the authors' GPT-2 table that were not tuned on."""

import tempfile
from pathlib import Path
from typing import Any

import polars as pl

from actors.executor import RayExecutor
from benchmarks.common import (
    pairs_for,
    print_header,
    print_row,
    published_rows,
    reach,
    sweep,
    table_parser,
)
from sweeper.config.job import Job
from sweeper.data.targets import RankTask
from sweeper.execution.stage import TaskList
from sweeper.planning.resolved_job import resolve_job
from sweeper.report.page import write_report

GOALS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "anything-but": {"avoid": True},
    "within-8": {"within": 8},
    "probability-0.5": {"probability": 0.5},
    "probability-0.9": {"probability": 0.9},
    "even-odds": {"distance": 0.25},
}
_PLOTTED = ("greedy", "probability-0.5", "probability-0.9")


def own_tokens(executor: RayExecutor, model: str, states: pl.Series) -> list[list[int]]:
    resolved, inputs = resolve_job(Job(model=model, bos=False)), list(map(tuple, states.to_list()))
    ranking = TaskList(
        resolved.constraints,
        "states ranked",
        [RankTask(ids, 1, False) for ids in dict.fromkeys(inputs)],
    )
    executor.prepare(resolved.make_replica_spec(max(map(len, inputs))))
    executor.run(ranking)
    return [ranking.results[ids] for ids in inputs]


def main() -> None:
    parser = table_parser(__doc__, rows=100)
    parser.add_argument("--goals", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--budget", type=int)
    parser.add_argument("--tuning", action="store_true", help="take the rows that are for tuning")
    parser.add_argument(
        "--keep", type=Path, help="where the runs stay, with a report of the curves"
    )
    options = parser.parse_args()
    rows = published_rows(options.table, options.rows, options.seed, tuning=options.tuning)
    pairs, runs = pairs_for(options.model, rows)["x0_ids", "y_ids"], {}
    print_header("tokens a pair")
    with tempfile.TemporaryDirectory() as scratch, RayExecutor() as executor:
        folder, file = options.keep or Path(scratch), Path(scratch) / "pairs.parquet"
        for name in options.goals:
            goal_pairs = pairs
            if name == "anything-but":
                goal_pairs = pairs.with_columns(
                    y_ids=pl.Series(own_tokens(executor, options.model, pairs["x0_ids"]))
                )
            elif name == "even-odds":
                goal_pairs = pairs.select(
                    "x0_ids", y_any=pl.lit([" red", " blue"]), y_weights=pl.lit([1, 1])
                )
            goal_pairs.write_parquet(file)
            job = {"model": options.model, "bos": False, "pairs": file, "budget": options.budget}
            runs[name] = sweep(job, {"goal": GOALS[name], "out": folder / name}, executor)
            results = runs[name].results()
            if failed := results.filter(status="failed").height:
                raise SystemExit(f"{failed} pairs failed, and would be counted as not reached.")
            print_row(
                name,
                reach(results["k"]),
                f"{results['model_tokens'].sum() / goal_pairs.height:,.0f}",
            )
        if options.keep and set(_PLOTTED) <= set(runs):
            write_report([runs[name] for name in _PLOTTED], f"{folder}/report")


if __name__ == "__main__":
    main()
