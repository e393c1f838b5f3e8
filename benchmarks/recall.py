"""Measures the share of planted pairs that the search reaches at their known length, and its cost."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from benchmarks.common import open_work_folder, print_header, print_row
from benchmarks.planted import read_planted_pairs
from benchmarks.search import check_witnesses, read_results
from sweeper import Searcher

_PAIRS_FOLDER = Path.home() / ".cache" / "reachability-sweeper" / "planted"


def measure_recall(
    *,
    corpus: Path,
    model: str,
    k: Sequence[int],
    states: Sequence[int],
    per_state: int,
    seed: int,
    budgets: Sequence[int],
    pairs_folder: Path,
    keep: Path | None,
) -> None:
    """Sweep all lengths' pairs in one run for each budget. The search is not told their lengths."""
    if len(states) not in (1, len(k)):
        raise SystemExit("Give --states once, or once for each --k.")
    sizes = {"per_state": per_state, "seed": seed}
    planted = pl.concat(
        read_planted_pairs(pairs_folder, model, corpus, k=length, states=count, **sizes)
        for length, count in zip(k, [*states] * len(k), strict=False)
    )
    titles = ("pairs", "recall", "with one witness", "their recall", "tokens a pair")
    print_header("budget", "k", *titles)
    with open_work_folder(keep) as folder, Searcher(model, bos=False, audit=0) as searcher:
        for budget in budgets:
            pairs, out = planted["x0_ids", "y_ids"], folder / f"budget-{budget}"
            results = read_results(run := searcher.sweep(pairs, budget=budget or None, out=out))
            check_witnesses(model, run.manifest["model"]["dtype"], results)
            for row in summarise_recall(planted, results).rows():
                print_row(f"{budget:,}" if budget else "default", *row)


def summarise_recall(planted: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """Give the table's cells for each planted length."""
    rows = planted.hstack(results["k", "model_tokens"]).with_columns(
        length=pl.col("witness").list.len()
    )
    recalled = 100 * (pl.col("k") <= pl.col("length")).fill_null(False)
    is_rare = pl.col("witnesses") == 1
    return rows.group_by("length", maintain_order=True).agg(
        pairs=pl.len(),
        recall=recalled.mean().round(1),
        rare_pairs=is_rare.sum(),
        rare_recall=recalled.filter(is_rare).mean().round(1),
        tokens=pl.mean("model_tokens").round().cast(pl.Int64),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a text file, which gives the states")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--k", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--states", type=int, nargs="+", default=[6], help="for each k")
    parser.add_argument("--per-state", type=int, default=10, help="the most targets of a state")
    parser.add_argument("--seed", type=int, default=0, help="for the states and the prompts")
    parser.add_argument("--budgets", type=int, nargs="+", default=[0], help="0 is the default")
    parser.add_argument("--pairs-folder", type=Path, default=_PAIRS_FOLDER, help="where pairs stay")
    parser.add_argument("--keep", type=Path, help="where the runs stay, and resume from")
    measure_recall(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
