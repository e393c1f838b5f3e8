"""The fast ladder against the authors' table and nanoGCG, on rows that it was not tuned on."""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import torch
from transformers import AutoModelForCausalLM

from actors import run_sweep
from benchmarks.common import (
    LENGTHS,
    algorithm_1_tokens,
    pairs_for,
    print_header,
    print_row,
    published_rows,
    reach,
    table_parser,
)
from benchmarks.reach_plot import PLOTTED, Result, reach_against_cost
from sweeper.job.config import DEFAULT_BUDGET


def main() -> None:
    parser = table_parser(__doc__, rows=400)
    parser.add_argument("--budgets", type=int, nargs="+", default=[DEFAULT_BUDGET])
    parser.add_argument("--gpus", type=int, help="split each replica's model over so many ranks")
    parser.add_argument("--nanogcg", metavar="PYTHON", help="a Python that has nanogcg")
    parser.add_argument("--plot", type=Path, help="where to draw reach against cost")
    parser.add_argument("--keep", type=Path, help="where to keep the run folders")
    options = parser.parse_args()
    if options.nanogcg and (options.forbid_target or DEFAULT_BUDGET not in options.budgets):
        parser.error(f"nanoGCG is matched to a run with the budget {DEFAULT_BUDGET} and no ban")
    if options.keep and options.keep.exists():  # a resumed run would be timed wrongly
        parser.error(f"{options.keep} exists already")
    print_header("tokens a pair", "times cheaper", "seconds a pair", "contain y")
    results: list[Result] = []
    for result in _results(options):
        results.append(result)
        print_row(
            f"{result.search}, {result.variant}",
            [
                share if result.only_k in (None, k) else None
                for k, share in zip(LENGTHS, reach(result.ks), strict=True)
            ],
            f"{result.tokens:,.0f}",
            f"{results[0].tokens / result.tokens:,.0f}",
            "" if result.seconds is None else f"{result.seconds:.1f}",
            "" if result.copied is None else f"{result.copied:.0%}",
        )
    if options.plot:
        options.plot.write_bytes(reach_against_cost(results))


def _results(options: argparse.Namespace) -> Iterator[Result]:
    rows = published_rows(options.table, options.rows, options.seed)
    costs = [algorithm_1_tokens(len(state), k) for state, k in rows["x0_ids", "k"].rows()]
    ks, tokens = rows["k"].to_list(), sum(costs) / len(costs)
    yield Result("Algorithm 1", "published for GPT-2", ks, tokens, copied=_copied(rows))
    pairs, cost_of = pairs_for(options.model, rows)["x0_ids", "y_ids"], {}
    for budget in options.budgets:
        result = _fast(options, pairs, budget)
        cost_of[budget] = result.tokens
        yield result
    for k in PLOTTED if options.nanogcg else ():
        yield _nanogcg(options, pairs, k, cost_of[DEFAULT_BUDGET])


def _fast(options: argparse.Namespace, pairs: pl.DataFrame, budget: int) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "pairs.parquet"
        pairs.write_parquet(file)
        job = {"model": options.model, "pairs": file, "budget": budget, "bos": False}
        job["prompt"] = {"forbid_target": options.forbid_target}
        job |= {"dtype": options.dtype, "engine": "torch", "gpus": options.gpus}
        started = time.monotonic()
        run = run_sweep(job, (options.keep or Path(scratch)) / f"budget-{budget}")
        rows = run.results()
    seconds = (time.monotonic() - started) / rows.height
    if failed := rows.filter(status="failed").height:
        raise SystemExit(f"{failed} pairs failed, and would be counted as not reached.")
    _check_with_generate(options.model, run.manifest["model"]["dtype"], rows)
    tokens = float(rows["model_tokens"].sum()) / rows.height
    return Result("fast", f"budget {budget:,}", rows["k"].to_list(), tokens, seconds, _copied(rows))


def _check_with_generate(name: str, dtype: str, rows: pl.DataFrame) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    for prompt, state, target in rows.drop_nulls("k")["prompt_ids", "x0_ids", "y_ids"].rows():
        ids = torch.tensor([prompt + state], device=model.device)
        greedy = {"max_new_tokens": len(target), "do_sample": False, "pad_token_id": 0}
        said = model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)[0, ids.shape[1] :]
        if said.tolist() != target:
            raise SystemExit(
                f"After {prompt + state}, generate says {said.tolist()}, not {target}."
            )


def _nanogcg(options: argparse.Namespace, pairs: pl.DataFrame, k: int, tokens: float) -> Result:
    count = pairs.height
    request = {"model": options.model, "pairs": pairs.rows(), "k": k, "tokens": tokens * count}
    command = [options.nanogcg, str(Path(__file__).with_name("nanogcg_rival.py"))]
    done = subprocess.run(
        command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True
    )
    answer = json.loads(done.stdout.splitlines()[-1])
    tokens, seconds = answer["tokens"] / count, answer["seconds"] / count
    return Result("nanoGCG", f"k = {k}", answer["k"], tokens, seconds, only_k=k)


def _copied(rows: pl.DataFrame) -> float | None:
    shared = pl.col("prompt_ids").list.set_intersection("y_ids").list.len() > 0
    share: float | None = rows.filter(pl.col("k") > 0).select(shared.mean()).item()
    return share


if __name__ == "__main__":
    main()
