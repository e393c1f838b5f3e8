"""A corpus's lines, a few megabytes at a time."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any
from unittest.mock import patch

import polars as pl

from sweeper.core.errors import InputError, first_line, suggestion
from sweeper.core.files import kind_of, read_text
from sweeper.job.pair_keys import Dataset, Pairs
from sweeper.model.hub import hub_or_cache, retried
from sweeper.pairs.tables import MAX_BYTES, TABLE_KINDS, read_table

log = logging.getLogger(__name__)

MAX_STREAMED_BYTES = 4 << 30
_PIECE = r"(?s)(?=.).{0,4000000}[^\n]*\n?"  # whole lines

Lines = Callable[[], Iterable[pl.Series]]
"""Goes through the corpus from its start each time that it is called."""


def open_corpus(spec: Pairs) -> tuple[str, Lines]:
    """Its name, and its lines."""
    if spec.dataset is not None:
        return Path(spec.dataset.path).name, _streamed(spec.dataset)
    if spec.corpus is None:
        # Model-written prose about nothing in particular: for a first run, not for a result.
        return "built-in", _split((resources.files(__package__) / "corpus.txt").read_text("utf-8"))
    path = Path(spec.corpus).expanduser()
    if kind_of(path) not in TABLE_KINDS:
        return path.name, _split(read_text(path, MAX_BYTES, spec.encoding))
    table = read_table(path, {"text": "text"}, spec.columns, spec.encoding, of_texts=True)
    column = table.frame["text"]
    try:
        lines = column.cast(pl.String).fill_null("")
    except pl.exceptions.PolarsError:
        lines = None
    if lines is None or column.dtype.is_nested():
        raise InputError(f"{path}: its column of text holds {column.dtype}, not one text a row.")
    return path.name, lambda: [lines]


def _split(text: str) -> Lines:
    pieces = (piece[0].removesuffix("\n") for piece in re.finditer(_PIECE, text))
    chunks = [pl.Series(piece.split("\n"), dtype=pl.String) for piece in pieces]
    return lambda: chunks


@retried
def fetch_dataset(spec: Dataset) -> None:
    """Download it whole, as a stream leaves nothing in the cache."""
    with _loading(spec) as load:
        load(streaming=False)


@contextmanager
def _loading(spec: Dataset) -> Iterator[Callable[..., Any]]:
    import datasets

    with hub_or_cache(spec.path) as is_cut_off:
        is_offline = is_cut_off or datasets.config.HF_HUB_OFFLINE
        # A stream cannot be sliced, nor read from the cache with no network.
        streams = not (is_offline or re.search(r"[\[+]", spec.split))
        options = {"split": spec.split, "revision": spec.revision, "streaming": streams}
        try:
            with patch.object(datasets.config, "HF_HUB_OFFLINE", is_offline):
                yield partial(datasets.load_dataset, spec.path, spec.name, **options)
        except InputError:
            raise
        except Exception as error:  # the hub, the file system and each format raise their own kinds
            raise InputError(
                f"Cannot load the dataset '{spec.path}': {first_line(error)}"
            ) from None


def _streamed(spec: Dataset) -> Lines:
    def lines() -> Iterator[pl.Series]:
        read = 0
        with _loading(spec) as load:
            for batch in load().with_format("arrow").iter(1000):
                yield (column := _text_column(spec, batch))
                if (read := read + int(column.str.len_bytes().sum())) > MAX_STREAMED_BYTES:
                    warn_once()
                    return

    @cache
    def warn_once() -> None:
        size = MAX_STREAMED_BYTES >> 30
        log.warning("States are sampled from the first %d GiB of '%s' only.", size, spec.path)

    return lines


def _text_column(spec: Dataset, batch: Any) -> pl.Series:
    if spec.column not in batch.column_names:
        hint = suggestion(spec.column, batch.column_names)
        raise InputError(f"The dataset '{spec.path}' has no column '{spec.column}'. {hint}")
    column = pl.Series(batch[spec.column])
    if column.dtype not in (pl.String, pl.Null):
        raise InputError(f"The column '{spec.column}' of '{spec.path}' does not hold text.")
    return column.cast(pl.String).fill_null("")
