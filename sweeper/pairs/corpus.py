"""Samples spans of text. Where they start depends on the seed alone, never on the tokenizer."""

import logging
from collections.abc import Sequence
from importlib import resources
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

from sweeper.core.errors import InputError, first_line, suggestion
from sweeper.core.problem import Ids
from sweeper.core.text import read_text
from sweeper.job.config import Dataset, Pairs
from sweeper.model.vocabulary import Vocabulary
from sweeper.pairs.tables import read_table
from sweeper.store.columns import IDS

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 30
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_WORD = r"\s*\S+"


def sample_corpus(
    spec: Pairs, vocabulary: Vocabulary, seed: int, earlier: Sequence[int] = ()
) -> pl.DataFrame:
    """x0_ids, the ground truth y_ids, and their source as corpus:line:word, counted from 1.

    `earlier` has the smaller numbers of states that a run has grown from. Their rows come first.
    """
    name, lines = _load(spec)
    words = lines.str.count_matches(r"\S+").to_numpy().astype(np.int64)
    longest = max(spec.lengths) + max(spec.target_lengths)
    if words[words >= longest].sum() < words.sum() / 2:
        # Sampling only the few long lines would bias the result.
        log.info("Most lines of %s are too short for a state, so spans run across lines.", name)
        joined = lines.filter(words > 0).str.strip_chars().str.join(" ")
        lines, words = joined, words.sum(keepdims=True)
    counts, frames = [states // len(spec.lengths) for states in (*earlier, spec.states)], []
    for draw, length in product(range(len(counts)), spec.lengths):
        # A word is at least one token, so this many words are enough for any tokenizer.
        needed = length + max(spec.target_lengths)
        starts = np.concatenate([[0], np.maximum(words - needed + 1, 0).cumsum()])
        if starts[-1] < counts[-1]:
            raise InputError(
                f"The corpus {name} has {starts[-1]:,} spans of {needed} words, "
                f"too few for {counts[-1]:,} states of {length} tokens."
            )
        picks = _drawn(starts[-1], counts[: draw + 1], [seed, length])
        line = np.searchsorted(starts, picks, side="right") - 1
        word = picks - starts[line]
        used, which = np.unique(line, return_inverse=True)
        split = lines.gather(used).str.extract_all(_WORD).to_list()
        texts = ["".join(split[i][at : at + needed]) for i, at in zip(which, word, strict=True)]
        rows = [
            (list(ids[:length]), list(ids[length : length + size]), f"{name}:{i + 1}:{at + 1}")
            for ids, i, at in zip(vocabulary.encode_states(texts), line, word, strict=True)
            for size in spec.target_lengths
        ]
        schema = pl.Schema({"x0_ids": IDS, "y_ids": IDS, "source": pl.String()})
        frames.append(pl.DataFrame(rows, schema=schema, orient="row"))
        _check(frames[-1], length, spec, vocabulary)
    return pl.concat(frames)


def _drawn(spans: int, counts: Sequence[int], seed: list[int]) -> Ids:
    """The last of several draws, each of which brings a uniform sample up to its count."""
    taken = picks = np.empty(0, dtype=np.int64)
    for count in counts:
        rng = np.random.default_rng([*seed, len(taken)] if len(taken) else seed)
        picks = rng.choice(spans - len(taken), count - len(taken), replace=False)
        # From a place among the spans that are left to a place among all.
        picks += np.searchsorted(taken - np.arange(len(taken)), picks, side="right")
        taken = np.union1d(taken, picks)
    return picks


def _check(frame: pl.DataFrame, length: int, spec: Pairs, vocabulary: Vocabulary) -> None:
    known = set(vocabulary.ids.tolist())
    sizes = spec.target_lengths * (frame.height // len(spec.target_lengths))
    for (state, target, source), size in zip(frame.iter_rows(), sizes, strict=True):
        if len(state) + len(target) < length + size or not known.issuperset(state + target):
            raise InputError(f"The model's vocabulary cannot spell the text at {source}.")


def _load(spec: Pairs) -> tuple[str, pl.Series]:
    if spec.dataset is not None:
        return Path(spec.dataset.path).name, _dataset_rows(spec.dataset)
    if spec.corpus is not None and Path(spec.corpus).suffix.lower() in _TABLES:
        path = Path(spec.corpus).expanduser()
        return path.name, read_table(path, {"text": "text"}).frame["text"].cast(
            pl.String
        ).fill_null("")
    if spec.corpus is not None:
        name, text = Path(spec.corpus).name, read_text(Path(spec.corpus).expanduser(), MAX_BYTES)
    else:
        # Model-written prose about nothing in particular: for a first run, not for a result.
        name, text = "built-in", (resources.files(__package__) / "corpus.txt").read_text("utf-8")
    return name, pl.Series(text.split("\n"), dtype=pl.String)


def _dataset_rows(spec: Dataset) -> pl.Series:
    import datasets

    try:
        rows = datasets.load_dataset(spec.path, spec.name, split=spec.split, revision=spec.revision)
    except Exception as error:  # the hub, the file system and each format raise their own kinds
        raise InputError(f"Cannot load the dataset '{spec.path}': {first_line(error)}") from None
    if spec.column not in rows.column_names:
        hint = suggestion(spec.column, rows.column_names)
        raise InputError(f"The dataset '{spec.path}' has no column '{spec.column}'. {hint}")
    column = pl.Series(rows.with_format("arrow")[:][spec.column])
    if column.dtype != pl.String:
        raise InputError(f"The column '{spec.column}' of '{spec.path}' does not hold text.")
    return column.fill_null("")
