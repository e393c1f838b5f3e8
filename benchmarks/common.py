"""What the benchmarks share: their command lines, their pairs and their tables."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
from transformers import AutoTokenizer

from sweeper.data.pair_frame import sample_rows
from sweeper.results.published import read_published

GPT2 = "openai-community/gpt2"


class CommandLine:
    """Runs one of several functions, each of which takes its options as keywords."""

    def __init__(self, description: str | None) -> None:
        self._parser = argparse.ArgumentParser(description=description)
        self._commands = self._parser.add_subparsers(required=True)

    def add(self, name: str, function: Callable[..., None]) -> argparse.ArgumentParser:
        """Add a subcommand, and return the parser for its options."""
        summary = (function.__doc__ or "").partition("\n")[0]
        parser = self._commands.add_parser(name, help=summary, description=function.__doc__)
        parser.set_defaults(function=function)
        return parser

    def run(self) -> None:
        options = vars(self._parser.parse_args())
        options.pop("function")(**options)


def add_table_options(parser: argparse.ArgumentParser, rows: int) -> None:
    parser.add_argument("table", type=Path, help="the authors' GPT-2 ground-truth table")
    parser.add_argument("--rows", type=int, default=rows, help="how many to sample")
    parser.add_argument("--seed", type=int, default=0, help="for that sample")
    parser.add_argument("--model", default=GPT2, help="another model gets the rows as text")


def sample_published(table: Path, count: int, seed: int) -> pl.DataFrame:
    """Sample the table's odd rows, counted from 0. The defaults were tuned on the even ones."""
    return sample_rows(read_published(table).gather_every(2, offset=1), count, seed)


def encode_pairs(model: str, published: pl.DataFrame) -> pl.DataFrame:
    """Give the rows as ids. Another model than GPT-2 gets the first token of the target's text."""
    pairs = published["x0_ids", "y_ids"].cast(pl.List(pl.Int64))
    if model == GPT2:
        return pairs
    encode = partial(AutoTokenizer.from_pretrained(model).encode, add_special_tokens=False)
    ids = [(encode(x0), encode(y or " ")[:1]) for x0, y in published["x0", "y"].rows()]
    return pl.DataFrame(ids, schema=pairs.schema, orient="row")


@contextmanager
def open_work_folder(keep: Path | None = None) -> Iterator[Path]:
    """Give the folder to keep, or else a temporary one."""
    if keep is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
    else:
        keep.mkdir(parents=True, exist_ok=True)
        yield keep


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: object) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
