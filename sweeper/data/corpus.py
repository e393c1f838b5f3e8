"""Samples states and their ground-truth targets from a corpus.

Where a span starts depends on the seed alone, so every tokenizer gets the same spans.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sweeper.config.job import Pairs
from sweeper.core.errors import InputError
from sweeper.core.files import kind_of, read_text
from sweeper.core.problem import Ids
from sweeper.data.hf_datasets import stream_dataset
from sweeper.data.tables import MAX_BYTES, TABLE_KINDS, read_table
from sweeper.model.vocabulary import Vocabulary
from sweeper.store.columns import IDS

log = logging.getLogger(__name__)

_WORD = r"\s*\S+"
_BLOCK = r"(?:\s*\S+){1,16}"  # a whole corpus may be one line, too long to split into words
_PIECE = r"(?s)(?=.).{0,4000000}[^\n]*\n?"  # a few megabytes of whole lines
_SCHEMA: dict[str, Any] = {"x0_ids": IDS, "y_ids": IDS, "source": pl.String}

Lines = Callable[[], Iterable[pl.Series]]
"""Goes through the corpus from its start each time that it is called."""
_Rows = Iterator[tuple[list[int], list[int], str]]


def sample_corpus(
    spec: Pairs, vocabulary: Vocabulary, seed: int, earlier: Sequence[int] = ()
) -> pl.DataFrame:
    """Sample `x0_ids`, the ground truth `y_ids`, and their `source`: corpus:line:word, from 1.

    `earlier` has the smaller numbers of states that a run has grown from. Their rows come first.
    """
    name, lines = open_corpus(spec)
    counted = (chunk.str.count_matches(r"\S+").to_numpy() for chunk in lines())
    words = np.concatenate([np.zeros(0, dtype=np.int64), *counted])
    row_words = words.sum(keepdims=True) if spec.wrapped else words
    spans = _draw_spans(name, row_words, spec, seed, earlier)
    longest = max(spec.lengths) + max(spec.target_lengths)
    if not spec.wrapped and (share := words[words >= longest].sum() / words.sum()) < 0.5:
        log.warning(
            "The longest states come from the rows of %s that have %d words or more, and those "
            "hold %.0f%% of its words. To sample more of it, %s.",
            *(name, longest, 100 * share, _suggest_remedy(spec)),
        )
    starts, sizes = spans["start"].to_numpy(), spans["words"].to_numpy()
    texts = _read_spans(lines, words, bool(spec.wrapped), starts, sizes)
    spans = spans.with_columns(
        source=pl.format("{}:{}:{}", pl.lit(name), "line", "word"), text=texts
    )
    cut = _cut_by_words if spec.unit == "word" else _cut_by_tokens
    frames = []
    for chunk in spans.iter_slices(20_000):
        rows = list(cut(chunk, spec, vocabulary))
        unknown = vocabulary.tokenizer.unk_token_id
        span_texts = dict(chunk["source", "text"].rows())
        for state, target, source in rows:
            is_lost = unknown in target and vocabulary.tokenizer.unk_token not in span_texts[source]
            if is_lost or not (state and target and vocabulary.texts.keys() >= {*state, *target}):
                raise InputError(f"The model's vocabulary cannot spell the text at {source}.")
        frames.append(pl.DataFrame(rows, _SCHEMA, orient="row"))
    return pl.concat(frames)


def _is_text_file(spec: Pairs) -> bool:
    """Tell whether the corpus has lines, which may be wrapped, and not rows."""
    return spec.dataset is None and kind_of(Path(spec.corpus or "")) not in TABLE_KINDS


def open_corpus(spec: Pairs) -> tuple[str, Lines]:
    """Return the corpus's name, and a reader of its lines or rows."""
    if spec.dataset is not None:
        return Path(spec.dataset.path).name, stream_dataset(spec.dataset)
    if spec.corpus is None:
        # Model-written prose about nothing in particular: for a first run, not for a result.
        text = (resources.files(__package__) / "corpus.txt").read_text("utf-8")
        return "built-in", _split_lines(text)
    path = Path(spec.corpus).expanduser()
    if _is_text_file(spec):
        return path.name, _split_lines(read_text(path, MAX_BYTES, spec.encoding, has_key=True))
    if spec.wrapped:
        raise InputError(f"pairs.wrapped is for a text file; the rows of {path} are never joined.")
    table = read_table(path, {"text": "text"}, spec.columns, spec.encoding, texts_only=True)
    column = table.frame["text"]
    try:
        lines = column.cast(pl.String).fill_null("")
    except pl.exceptions.PolarsError:
        lines = None
    if lines is None or column.dtype.is_nested():
        raise InputError(f"{path}: its column of text holds {column.dtype}, not one text a row.")
    return path.name, lambda: [lines]


def _split_lines(text: str) -> Lines:
    pieces = (
        piece[0].replace("\r\n", "\n").removesuffix("\n") for piece in re.finditer(_PIECE, text)
    )
    chunks = [pl.Series(piece.split("\n"), dtype=pl.String) for piece in pieces]
    return lambda: chunks


def _suggest_remedy(spec: Pairs) -> str:
    """Say what to do about rows that are too short."""
    joining = ", or set pairs.wrapped: true if its lines are hard-wrapped prose"
    return "ask for shorter pairs.lengths" + (joining if _is_text_file(spec) else "")


def _draw_spans(
    name: str, words: Ids, spec: Pairs, seed: int, earlier: Sequence[int]
) -> pl.DataFrame:
    """Draw a span for each state: where it starts among all words, and how many it has."""
    counts, frames = [states // len(spec.lengths) for states in (*earlier, spec.states)], []
    for draw, length in product(range(len(counts)), spec.lengths):
        # A word is at least one token, so this many words are enough for any tokenizer.
        span_words = length + max(spec.target_lengths)
        starts = np.concatenate([[0], np.maximum(words - span_words + 1, 0).cumsum()])
        if starts[-1] < counts[-1]:
            cause = "Ask for fewer pairs.states."
            if words.sum() - span_words + 1 >= counts[-1]:
                cause = (
                    f"A state lies within one row or line, and these are too short: the longest has "
                    f"{words.max():,} words. Ask for fewer states, or {_suggest_remedy(spec)}."
                )
            raise InputError(
                f"The corpus {name} has {starts[-1]:,} spans of {span_words} words, "
                f"too few for {counts[-1]:,} states of {length} {spec.unit}s. {cause}"
            )
        picks = _drawn(starts[-1], counts[: draw + 1], [seed, length])
        line = np.searchsorted(starts, picks, side="right") - 1
        word = picks - starts[line]
        start = words.cumsum()[line] - words[line] + word
        frame = pl.DataFrame({"line": line + 1, "word": word + 1, "start": start})
        frames.append(frame.with_columns(length=length, words=span_words))
    return pl.concat(frames)


def _read_spans(lines: Lines, words: Ids, is_wrapped: bool, starts: Ids, sizes: Ids) -> pl.Series:
    """Read the text of each span, keeping in memory only the lines that the spans touch."""
    ends, touching = words.cumsum(), np.zeros(len(words) + 1, dtype=np.int64)
    first = np.searchsorted(ends, starts, side="right")
    np.add.at(touching, first, 1)
    np.add.at(touching, np.searchsorted(ends, starts + sizes - 1, side="right") + 1, -1)
    used = (touching.cumsum()[:-1] > 0) & (words > 0)
    kept, seen = [], 0
    for chunk in lines():
        if len(touched := chunk.filter(used[seen : (seen := seen + len(chunk))])):
            touched = " " + touched.str.strip_chars() if is_wrapped else touched
            kept.append(touched.str.extract_all(_BLOCK).explode().drop_nulls())
    blocks = pl.concat(kept)
    bounds = np.concatenate([[0], blocks.str.count_matches(r"\S+").to_numpy().cumsum()]).astype(int)
    offsets = starts - (words * ~used).cumsum()[first]
    low, high = (np.searchsorted(bounds, at, side="right") for at in (offsets, offsets + sizes - 1))
    joined = ["".join(blocks[a - 1 : b]) for a, b in zip(low.tolist(), high.tolist(), strict=True)]
    spans = pl.DataFrame({"text": joined, "skipped": offsets - bounds[low - 1], "size": sizes})
    text = (
        pl.col("text")
        .str.extract_all(_WORD)
        .list.slice(pl.col("skipped"), pl.col("size"))
        .list.join("")
    )
    is_very_first = pl.Series((starts == 0) & is_wrapped)  # no line was joined in front of it
    return spans.select(pl.when(is_very_first).then(text.str.strip_chars()).otherwise(text))["text"]


def _cut_by_tokens(spans: pl.DataFrame, spec: Pairs, vocabulary: Vocabulary) -> _Rows:
    encoded = vocabulary.encode_spans(spans["text"].to_list())
    for ids, (length, source) in zip(encoded, spans["length", "source"].iter_rows(), strict=True):
        for size in spec.target_lengths:
            target = ids[length : length + size]
            yield list(ids[:length]), list(target) if len(target) == size else [], source


def _cut_by_words(spans: pl.DataFrame, spec: Pairs, vocabulary: Vocabulary) -> _Rows:
    words, length = pl.col("text").str.extract_all(_WORD), pl.col("length")
    states = vocabulary.encode_spans(
        spans.select(words.list.head(length).list.join(""))["text"].to_list()
    )
    targets = [
        vocabulary.encode_continuations(
            spans.select(words.list.slice(length, size).list.join(""))["text"].to_list()
        )
        for size in spec.target_lengths
    ]
    for state, source, *state_targets in zip(states, spans["source"], *targets, strict=True):
        yield from ((list(state), list(target), source) for target in state_targets)


def _drawn(spans: int, counts: Sequence[int], seed: list[int]) -> Ids:
    """Draw spans without replacement, in rounds that each grow the sample to a count.

    Only the last round's picks are returned.
    """
    taken = picks = np.empty(0, dtype=np.int64)
    for count in counts:
        rng = np.random.default_rng([*seed, len(taken)] if len(taken) else seed)
        picks = rng.choice(spans - len(taken), count - len(taken), replace=False)
        # From a place among the spans that are left to a place among all.
        picks += np.searchsorted(taken - np.arange(len(taken)), picks, side="right")
        taken = np.union1d(taken, picks)
    return picks
