"""The fast ladder against the authors' table, on rows that it was not tuned on."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import polars as pl

from actors import run_sweep
from benchmarks.common import (
    GPT2,
    algorithm_1_tokens,
    print_header,
    print_row,
    published_rows,
    reach,
    table_parser,
)
from sweeper.config import DEFAULT_BUDGET
from sweeper.report.style import panels, render, series

Point = tuple[str, list[float], float]
"""A name, its reach at each length, and its model tokens a pair."""


def main() -> None:
    parser = table_parser(__doc__, rows=400)
    parser.add_argument("--model", default=GPT2, help="another model gets the rows as text")
    parser.add_argument("--budgets", type=int, nargs="+", default=[DEFAULT_BUDGET])
    parser.add_argument("--forbid-target", action="store_true")
    parser.add_argument("--cores", type=int, help="the default is all")
    parser.add_argument("--nanogcg", metavar="PYTHON", help="a Python that has nanogcg")
    parser.add_argument("--plot", type=Path, help="where to draw reach against cost")
    parser.add_argument("--keep", type=Path, help="where to keep the run folders")
    options = parser.parse_args()
    rows = published_rows(options.table, options.rows, options.seed)
    points: list[Point] = []

    def show(
        name: str, ks: pl.Series, tokens: float, seconds: float | None, copied: str = ""
    ) -> None:
        points.append((name, reach(ks), tokens))
        pace = "" if seconds is None else f"{seconds / len(ks):.1f}"
        print_row(name, reach(ks), f"{tokens:,.0f}", f"{points[0][2] / tokens:,.0f}", pace, copied)

    print_header("tokens a pair", "times cheaper", "seconds a pair", "contain y")
    costs = [algorithm_1_tokens(len(state), k) for state, k in rows["x0_ids", "k"].rows()]
    show("Algorithm 1 on GPT-2, published", rows["k"], sum(costs) / len(costs), None, _copied(rows))
    with tempfile.TemporaryDirectory() as scratch:
        folder, pairs = options.keep or Path(scratch), Path(scratch) / "pairs.parquet"
        (
            rows["x0_ids", "y_ids"] if options.model == GPT2 else _retokenised(rows, options.model)
        ).write_parquet(pairs)
        for budget in options.budgets:
            job = {"model": options.model, "pairs": pairs, "budget": budget, "bos": False}
            job["prompt"] = {"forbid_target": options.forbid_target}
            if options.cores:
                job |= {"replicas": options.cores, "runtime": {"cpus": 1}}
            started = time.monotonic()
            results = run_sweep(job, folder / f"budget-{budget}").results()
            tokens = float(results["model_tokens"].sum()) / results.height
            show(
                f"fast, budget {budget:,}",
                results["k"],
                tokens,
                time.monotonic() - started,
                _copied(results),
            )
            if options.nanogcg and budget == DEFAULT_BUDGET:
                equal = results.filter(pl.col("base_rank") > 0)["model_tokens"].mean()
                for k in (2, 4, 10):
                    request = {"pairs": rows["x0_ids", "y_ids"].rows(), "k": k, "budget": equal}
                    answer = _nanogcg(options.nanogcg, request)
                    ks = pl.Series(answer["k"], dtype=pl.Int32)
                    show(f"nanoGCG at k = {k}", ks, answer["tokens"] / len(ks), answer["seconds"])
    if options.plot:
        options.plot.write_bytes(_plot(points))


def _copied(rows: pl.DataFrame) -> str:
    shared = pl.col("prompt_ids").list.set_intersection("y_ids").list.len() > 0
    return f"{rows.filter(pl.col('k') > 0).select(shared.mean()).item():.0%}"


def _retokenised(rows: pl.DataFrame, model: str) -> pl.DataFrame:
    """The state's text, and the first token of the target's."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(model).encode
    targets = [encode(text or " ", add_special_tokens=False)[:1] for text in rows["y"]]
    return rows.select("x0", y_ids=pl.Series(targets))


def _nanogcg(python: str, request: dict[str, Any]) -> dict[str, Any]:
    command = [python, str(Path(__file__).with_name("nanogcg_rival.py"))]
    done = subprocess.run(
        command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True
    )
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _plot(points: list[Point]) -> bytes:
    figure, axes = panels(3, size=(3.4, 3.4), across=3)
    fast = [point for point in points if point[0].startswith("fast")]
    lines = [("fast", fast), *((point[0], [point]) for point in points if point not in fast)]
    for panel, (column, k) in zip(axes, ((2, 2), (4, 4), (7, 10)), strict=True):
        for index, (name, own) in enumerate(lines):
            style = {**series(index), "markersize": 6}
            panel.plot(
                [cost for *_, cost in own],
                [found[column] for _, found, _ in own],
                label=name,
                **style,
            )
        panel.set(xscale="log", ylim=(0, 104), title=f"k ≤ {k}", xlabel="model tokens a pair")
    axes[0].set_ylabel("% of pairs reached")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    return render(figure, "png")


if __name__ == "__main__":
    main()
