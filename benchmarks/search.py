"""Measures how many of the authors' pairs the search reaches, and at what cost."""

import json
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import polars as pl
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import (
    GPT2,
    CommandLine,
    add_table_options,
    encode_pairs,
    open_work_folder,
    print_header,
    print_row,
    sample_published,
)
from benchmarks.rivals import LENGTHS, TROPT_METHODS, count_algorithm_1_tokens, run_tropt
from sweeper import Run, Searcher, open_run
from sweeper.config.job import DEFAULT_BUDGET
from sweeper.engines import embeddings
from sweeper.engines.patching import patch_attributes
from sweeper.search import surprisal

GOALS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "anything-but": {"avoid": True},
    "within-8": {"within": 8},
    "probability-0.5": {"probability": 0.5},
    "probability-0.9": {"probability": 0.9},
    "even-odds": {"distance": 0.25},
}
_REACH_TITLES = ("% reached at k ≤", *LENGTHS)


def compare_sweeps(
    *,
    table: Path,
    rows: int,
    seed: int,
    model: str,
    targets: str,
    forbid_text: bool,
    budgets: Sequence[int],
    tropt: str | None,
    tropt_k: Sequence[int],
    methods: Sequence[str],
    widths: Sequence[int],
    keep: Path | None,
) -> None:
    """Compare the default search with the paper's results, other budgets and TROPT's optimisers."""
    if forbid_text and tropt:
        raise SystemExit("TROPT's optimisers cannot forbid a text.")
    if keep and keep.exists() and any(keep.iterdir()):
        raise SystemExit(f"{keep} is not empty, and a resumed run would be timed wrongly.")
    published = sample_published(table, rows, seed)
    pairs = encode_pairs(model, published)
    if targets != "truth":
        pairs = replace_targets(model, pairs, last_rank=74 if targets == "top75" else None)
    print_header(*_REACH_TITLES, "mean k", "tokens a pair", "seconds a pair", "spell y")
    if (model, targets) == (GPT2, "truth"):
        costs = [count_algorithm_1_tokens(len(x0), k) for x0, k in published["x0_ids", "k"].rows()]
        _print_search("Algorithm 1, as published", published["k"], fmean(costs), "", "")
    with open_work_folder(keep) as folder:
        pairs.write_ndjson(file := folder.resolve() / "pairs.jsonl")
        job = {"model": model, "pairs": str(file), "bos": False, "engine": "torch", "audit": 0}
        job["prompt"] = {"forbid_text": forbid_text}
        tokens = _measure_sweep("fast", job, folder / "fast")
        for budget in dict.fromkeys(budgets):
            name = f"fast, budget {budget:,}"
            _measure_sweep(name, job | {"budget": budget}, folder / f"budget-{budget}")
    if tropt:
        for method, k, width in product(methods, tropt_k, widths):
            ks, spent, seconds = run_tropt(tropt, model, pairs, tokens, method, k, width)
            shares = zip(LENGTHS, format_reach(ks), strict=True)
            cells = [share if length == k else "" for length, share in shares]
            name = f"{method}, k = {k}, width {width}"
            print_row(name, *cells, "", f"{spent:,.0f}", f"{seconds:.2f}", "")


def compare_larger_budget(
    *, table: Path, rows: int, seed: int, model: str, budget: int, from_k: int, keep: Path | None
) -> None:
    """Measure what a larger budget adds to the default's curve.

    Only the rows that needed `from_k` tokens or more are swept again, and the cost given is theirs.
    """
    pairs = encode_pairs(model, sample_published(table, rows, seed))
    print_header(*_REACH_TITLES, "pairs swept", "tokens a pair")
    with open_work_folder(keep) as folder, Searcher(model, bos=False, audit=0) as searcher:
        ks = pl.repeat(None, pairs.height, dtype=pl.Int32, eager=True)
        for name, cap in (("default", None), (f"budget-{budget}", budget)):
            is_swept = (ks >= from_k).fill_null(True)
            if not is_swept.any():
                raise SystemExit(f"No row needed {from_k} tokens or more.")
            run = searcher.sweep(pairs.filter(is_swept), budget=cap, out=folder / name)
            check_witnesses(model, run.manifest["model"]["dtype"], results := read_results(run))
            ks = ks.scatter(is_swept.arg_true(), results["k"])
            tokens = fmean(results["model_tokens"])
            print_row(name, *format_reach(ks), results.height, f"{tokens:,.0f}")


def compare_goals(
    *,
    table: Path,
    rows: int,
    seed: int,
    model: str,
    goals: Sequence[str],
    budget: int | None,
    keep: Path | None,
) -> None:
    """Sweep the same states for each goal."""
    true_pairs = encode_pairs(model, sample_published(table, rows, seed))
    print_header(*_REACH_TITLES, "tokens a pair")
    with open_work_folder(keep) as folder, Searcher(model, bos=False, audit=0) as searcher:
        for name in goals:
            pairs = true_pairs
            if name == "anything-but":
                pairs = replace_targets(model, pairs, last_rank=0)
            elif name == "even-odds":
                colours, odds = pl.lit([" red", " blue"]), pl.lit([1, 1])
                pairs = pairs.select("x0_ids", y_any=colours, y_weights=odds)
            run = searcher.sweep(pairs, goal=GOALS[name], budget=budget, out=folder / name)
            results = read_results(run)
            print_row(name, *format_reach(results["k"]), f"{fmean(results['model_tokens']):,.0f}")


def compare_natural(
    *,
    table: Path,
    rows: int,
    seed: int,
    model: str,
    bits: float,
    budget: int | None,
    keep: Path | None,
) -> None:
    """Search among plausible prompts, and compare with filtering the default search's candidates.

    Filtering's budget is raised until it has spent at least as much.
    """
    pairs, limits = (
        encode_pairs(model, sample_published(table, rows, seed)),
        {"max_surprisal": bits},
    )
    print_header(*_REACH_TITLES, "tokens a pair")
    with (
        open_work_folder(keep) as folder,
        Searcher(model, bos=False, audit=0, prompt=limits) as searcher,
    ):

        def measure(name: str, cap: int | None) -> float:
            results = read_results(run := searcher.sweep(pairs, budget=cap, out=folder / name))
            check_witnesses(model, run.manifest["model"]["dtype"], results)
            tokens = fmean(results["model_tokens"])
            print_row(name, *format_reach(results["k"]), f"{tokens:,.0f}")
            return tokens

        spent = measure("natural", budget)
        unguided = [
            (embeddings, "FLUENCY", 0),
            (surprisal, "HOPELESS_BITS", 0),
            (surprisal, "LOGITS_A_BIT", 0),
        ]
        with patch_attributes(unguided):
            cap = round(1.5 * spent)
            while measure("filtered", cap) < spent:
                cap = cap * 3 // 2


def check_audit(
    *, table: Path, rows: int, seed: int, model: str, budget: int, sample: int, factor: int
) -> None:
    """Compare an audit's estimate with a sweep of all the pairs at the audit's budget."""
    pairs = encode_pairs(model, sample_published(table, rows, seed))
    with Searcher(model, bos=False, audit=0) as searcher:
        run = searcher.sweep(pairs, budget=budget)
        larger = searcher.sweep(pairs, budget=budget * factor).status()
        audit = searcher.audit(run, sample, factor)
    print_header(*_REACH_TITLES, "tokens")
    for name, curve, column, tokens in (
        ("the run", audit["curve"], "epsilon", run.status()["model_tokens"]),
        ("the audit's estimate", audit["curve"], "audited", audit["model_tokens"]),
        ("its interval, from", audit["curve"], "high", None),
        ("its interval, to", audit["curve"], "low", None),
        ("the new run", larger["curve"], "epsilon", larger["model_tokens"]),
    ):
        shares = {
            k: f"{100 * (1 - share):.1f}" for k, share in pl.DataFrame(curve)["k", column].rows()
        }
        print_row(name, *(shares[k] for k in LENGTHS), f"{tokens:,}" if tokens else "")


def format_reach(ks: Iterable[int | None]) -> list[str]:
    """Give the percentage reached with at most each of `LENGTHS` tokens. None is a miss."""
    every_k = list(ks)
    reached = [sum(k is not None and k <= length for k in every_k) for length in LENGTHS]
    return [f"{100 * count / len(every_k):.1f}" for count in reached]


def compute_mean_k(ks: Iterable[int | None]) -> float:
    """Average the lengths, with a miss as one token more than the longest prompt."""
    return fmean(LENGTHS[-1] + 1 if k is None else k for k in ks)


@torch.no_grad()
def replace_targets(name: str, pairs: pl.DataFrame, last_rank: int | None) -> pl.DataFrame:
    """Give the states targets at evenly spaced ranks, from 0 to `last_rank` or the very last.

    Each state gets one target, so that few pairs still cover many states.
    """
    model, targets = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), []
    tokens = len(AutoTokenizer.from_pretrained(name))
    ranks = np.linspace(0, tokens - 1 if last_rank is None else last_rank, pairs.height).round()
    for state, rank in zip(pairs["x0_ids"].to_list(), ranks, strict=True):
        logits = model(torch.tensor([state])).logits[0, -1, :tokens]
        targets.append([int(logits.argsort(descending=True)[int(rank)])])
    return pairs.with_columns(y_ids=pl.Series(targets))


def check_witnesses(name: str, dtype: str, results: pl.DataFrame) -> None:
    """Give every witness to plain `generate`, and stop if one fails."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    for prompt, state, target in results.drop_nulls("k")["prompt_ids", "x0_ids", "y_ids"].rows():
        ids = torch.tensor([prompt + state], device=model.device)
        greedy = {"max_new_tokens": len(target), "do_sample": False, "pad_token_id": 0}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)
        if (said := output[0, ids.shape[1] :].tolist()) != target:
            raise SystemExit(f"After {prompt + state}, generate says {said}, not {target}.")


def _measure_sweep(name: str, job: dict[str, Any], out: Path) -> float:
    """Time the whole of `sweeper run`, print its row, and return its mean tokens a pair."""
    (job_file := out.with_suffix(".yaml")).write_text(json.dumps(job))
    started = time.monotonic()
    subprocess.check_output([sys.executable, "-m", "jobs", "run", job_file, "--out", out])
    seconds = time.monotonic() - started
    results = read_results(run := open_run(out))
    check_witnesses(job["model"], run.manifest["model"]["dtype"], results)
    tokens = fmean(results["model_tokens"])
    spells_target = results.filter(pl.col("k") > 0)["spells_target"].drop_nulls()
    spelt = f"{fmean(spells_target):.0%}" if len(spells_target) else ""
    _print_search(name, results["k"], tokens, f"{seconds / results.height:.2f}", spelt)
    return tokens


def read_results(run: Run) -> pl.DataFrame:
    results = run.results()
    if failed := results.filter(status="failed").height:
        raise SystemExit(f"{failed} pairs failed, and would be counted as not reached.")
    return results


def _print_search(name: str, ks: pl.Series, tokens: float, seconds: str, spelt: str) -> None:
    mean_k = f"{compute_mean_k(ks):.2f}"
    print_row(name, *format_reach(ks), mean_k, f"{tokens:,.0f}", seconds, spelt)


def main() -> None:
    commands = CommandLine(__doc__)

    add_table_options(sweep := commands.add("sweep", compare_sweeps), rows=300)
    sweep.add_argument("--targets", choices=("truth", "top75", "uniform"), default="truth")
    sweep.add_argument("--forbid-text", action="store_true")
    sweep.add_argument("--budgets", type=int, nargs="+", default=[], help="beside the default")
    sweep.add_argument("--tropt", metavar="PYTHON", help="a Python that has tropt")
    sweep.add_argument("--tropt-k", type=int, nargs="+", default=[4], choices=LENGTHS[1:])
    sweep.add_argument(
        "--methods", type=str.upper, nargs="+", default=TROPT_METHODS, choices=TROPT_METHODS
    )
    sweep.add_argument("--widths", type=int, nargs="+", default=[4, 8, 16], help="TROPT's")
    sweep.add_argument("--keep", type=Path, help="a new folder, where the runs stay")

    add_table_options(larger := commands.add("larger", compare_larger_budget), rows=100)
    larger.add_argument("--budget", type=int, default=10 * DEFAULT_BUDGET)
    larger.add_argument("--from-k", type=int, default=2)
    larger.add_argument("--keep", type=Path, help="where the runs stay, and resume from")

    add_table_options(goals := commands.add("goals", compare_goals), rows=100)
    goals.add_argument("--goals", nargs="+", choices=GOALS, default=list(GOALS))
    goals.add_argument("--budget", type=int)
    goals.add_argument("--keep", type=Path, help="where the runs stay, and resume from")

    natural = commands.add("natural", compare_natural)
    add_table_options(natural, rows=100)
    natural.add_argument("--bits", type=float, default=10, help="the most a token")
    natural.add_argument("--budget", type=int)
    natural.add_argument("--keep", type=Path, help="where the runs stay")

    add_table_options(audit := commands.add("audit", check_audit), rows=150)
    audit.add_argument("--budget", type=int, default=2000)
    audit.add_argument("--sample", type=int, default=30)
    audit.add_argument("--factor", type=int, default=10)

    commands.run()


if __name__ == "__main__":
    main()
