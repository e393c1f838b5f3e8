"""The fast ladder against the authors' table and other searches, on rows it was not tuned on."""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import rivals
from benchmarks.common import (
    GPT2,
    LENGTHS,
    algorithm_1_tokens,
    mean_k,
    pairs_for,
    print_header,
    print_row,
    published_rows,
    reach,
    table_parser,
)
from benchmarks.reach_plot import Result, reach_against_cost
from sweeper import open_run

_TOP = 75


def main() -> None:
    parser = table_parser(__doc__, rows=300)
    parser.add_argument("--targets", choices=("truth", "top75", "uniform"), default="truth")
    parser.add_argument("--budgets", type=int, nargs="+", default=[], help="beside the default")
    parser.add_argument("--gpus", type=int, help="split each replica's model over so many ranks")
    parser.add_argument("--release", type=Path, metavar="CHECKOUT", help="of another commit")
    parser.add_argument("--tropt", metavar="PYTHON", help="a Python that has tropt")
    parser.add_argument("--tropt-k", type=int, nargs="+", default=[2, 4, 10], choices=LENGTHS[1:])
    parser.add_argument(
        "--methods", nargs="+", default=rivals.TROPT_METHODS, choices=rivals.TROPT_METHODS
    )
    parser.add_argument("--widths", type=int, nargs="+", default=[4, 8, 16], help="TROPT's")
    parser.add_argument("--plot", type=Path, help="where to draw reach against cost")
    parser.add_argument("--keep", type=Path, help="where the runs stay, and are taken from")
    options = parser.parse_args()
    if options.forbid_text and (options.tropt or options.release):
        parser.error("the rivals cannot forbid a text")
    print_header("mean k", "tokens a pair", "seconds a pair", "spell y")
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as scratch:
        for result in _results(options, options.keep or Path(scratch)):
            results.append(result)
            _print(result)
    if options.plot:
        options.plot.write_bytes(reach_against_cost(results))


def _print(result: Result) -> None:
    shares = zip(LENGTHS, reach(result.ks), strict=True)
    print_row(
        f"{result.search}, {result.variant}",
        [share if result.only_k in (None, k) else None for k, share in shares],
        "" if result.only_k else f"{mean_k(result.ks):.2f}",
        f"{result.tokens:,.0f}",
        "" if result.seconds is None else f"{result.seconds:.2f}",
        "" if result.spelt is None else f"{result.spelt:.0%}",
    )


def _results(options: argparse.Namespace, folder: Path) -> Iterator[Result]:
    rows = published_rows(options.table, options.rows, options.seed)
    if (options.model, options.targets) == (GPT2, "truth"):
        costs = [algorithm_1_tokens(len(state), k) for state, k in rows["x0_ids", "k"].rows()]
        yield Result("Algorithm 1", "as published", rows["k"].to_list(), sum(costs) / len(costs))
    pairs, file = _pairs(options, rows), folder.resolve() / "pairs.jsonl"
    if file.exists() and not pl.read_ndjson(file).equals(pairs):
        raise SystemExit(f"{folder} holds runs on other pairs.")
    folder.mkdir(parents=True, exist_ok=True)
    pairs.write_ndjson(file)
    job = {"model": options.model, "pairs": str(file), "bos": False, "engine": "torch"}
    job |= {"dtype": options.dtype, "gpus": options.gpus}
    if options.forbid_text:
        job["prompt"] = {"forbid_text": True}
    if options.release:
        yield _sweep("release", "default budget", options.release, job, folder / "release")
    yield (default := _sweep("fast", "default budget", rivals.HERE, job, folder / "fast"))
    for budget in options.budgets:
        budgeted = {**job, "budget": budget}
        yield _sweep(
            "fast", f"budget {budget:,}", rivals.HERE, budgeted, folder / f"budget-{budget}"
        )
    if options.tropt:
        tropt = rivals.Tropt(options.tropt, options.model, pairs, default.tokens, folder)
        for method, k, width in product(options.methods, options.tropt_k, options.widths):
            yield tropt.run(method, width, k)


def _pairs(options: argparse.Namespace, rows: pl.DataFrame) -> pl.DataFrame:
    """Ranked targets come one to a state, so that few pairs still cover many states."""
    pairs = pairs_for(options.model, rows)["x0_ids", "y_ids"].cast(pl.List(pl.Int64))
    if options.targets == "truth":
        return pairs
    model, targets = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"), []
    tokens = len(AutoTokenizer.from_pretrained(options.model))
    last = _TOP - 1 if options.targets == "top75" else tokens - 1
    for state, rank in zip(
        pairs["x0_ids"], np.linspace(0, last, pairs.height).round(), strict=True
    ):
        with torch.no_grad():
            logits = model(torch.tensor([state.to_list()])).logits[0, -1, :tokens]
        targets.append([int(logits.argsort(descending=True)[int(rank)])])
    return pairs.with_columns(y_ids=pl.Series(targets))


def _sweep(search: str, variant: str, checkout: Path, job: dict[str, Any], out: Path) -> Result:
    seconds = rivals.timed_sweep(checkout, job, out)
    rows = (run := open_run(out)).results()
    _check_with_generate(job["model"], run.manifest["model"]["dtype"], rows)
    tokens, spelt = rows.select(
        pl.mean("model_tokens"), pl.col("spells_target").filter(pl.col("k") > 0).mean()
    ).row(0)
    return Result(search, variant, rows["k"].to_list(), tokens, seconds / rows.height, spelt)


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


if __name__ == "__main__":
    main()
