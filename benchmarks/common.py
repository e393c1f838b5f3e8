"""Rows of the authors' GPT-2 table, and the arithmetic that the search benchmarks share."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl
from transformers import AutoTokenizer

from sweeper import Run, open_run
from sweeper.data.pair_frame import add_pair_ids, sample_rows
from sweeper.execution.executor import Executor
from sweeper.experiments.base import run_experiment
from sweeper.experiments.sweep import SweepExperiment
from sweeper.planning.request import make_request
from sweeper.results.published import read_published

LENGTHS = (0, 1, 2, 3, 4, 6, 8, 10)
GPT2 = "openai-community/gpt2"
_GPT2_VOCABULARY = 50257


def table_parser(description: str | None, rows: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("table", type=Path, help="the authors' GPT-2 ground-truth table")
    parser.add_argument("--rows", type=int, default=rows)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=GPT2, help="another model gets the rows as text")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--forbid-text", action="store_true")
    return parser


def published_rows(table: Path, count: int, seed: int, *, tuning: bool = False) -> pl.DataFrame:
    """The defaults were tuned on the even rows, so the odd ones measure them."""
    rows = read_published(table).gather_every(2, offset=0 if tuning else 1)
    return sample_rows(rows, count, seed)


def pairs_for(model: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Another model gets the state's text, and the first token of the target's."""
    pairs = rows["x0_ids", "y_ids"]
    if model != GPT2:
        encode = partial(AutoTokenizer.from_pretrained(model).encode, add_special_tokens=False)
        ids = [(encode(x0), encode(y or " ")[:1]) for x0, y in rows["x0", "y"].rows()]
        pairs = pl.DataFrame(ids, schema=pairs.schema, orient="row")
    return add_pair_ids(pairs, 0)


def sweep(job: Mapping[str, Any], overrides: Mapping[str, Any], executor: Executor) -> Run:
    return open_run(run_experiment(SweepExperiment(make_request(job, overrides)), executor))


def reach(ks: Iterable[int | None], lengths: Sequence[int] = LENGTHS) -> list[float]:
    """Percent reached with at most k tokens, for each length."""
    every_k = list(ks)
    return [
        100 * sum(k is not None and k <= most for k in every_k) / len(every_k) for most in lengths
    ]


def counted_k(ks: Iterable[int | None]) -> list[int]:
    """A miss counts as one token more than the longest prompt."""
    return [LENGTHS[-1] + 1 if k is None else k for k in ks]


def mean_k(ks: Iterable[int | None]) -> float:
    return fmean(counted_k(ks))


def algorithm_1_tokens(state: int, k: int | None) -> int:
    """What Algorithm 1 spends on a pair that it settles at length k."""
    tokens = state
    for length in LENGTHS[1:]:
        if k is None or length <= k:
            passes = _GPT2_VOCABULARY if length <= 3 else 34 * (768 + 2)
            tokens += passes * (state + length)
    return tokens


def print_row(name: str, values: Sequence[float | None], *rest: object, form: str = ".1f") -> None:
    cells = ["" if value is None else format(value, form) for value in values]
    print("|", " | ".join([name, *cells, *map(str, rest)]), "|", flush=True)


def print_header(*rest: str) -> None:
    print_row("% reached at k ≤", LENGTHS, *rest, form="d")
    print("|" + " --- |" * (1 + len(LENGTHS) + len(rest)))
