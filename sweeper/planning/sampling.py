"""A job's rows, where they are sampled from a corpus."""

from collections.abc import Sequence

import polars as pl
import psutil

from sweeper.config.job import Pairs
from sweeper.core.errors import InputError
from sweeper.data.alternatives import ANY_COLUMNS
from sweeper.data.choices import CHOICE_COLUMNS
from sweeper.data.corpus import sample_corpus
from sweeper.data.pair_frame import sample_indices
from sweeper.data.targets import uniform_targets
from sweeper.model.hardware import GIB
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.store.columns import IDS, make_nulls

RANKED = ("top", "ranks")
"""The kinds of target that the model has to rank."""
NO_TEXT = pl.lit(None, pl.String)
_BYTES_A_ROW = 1000  # the least that a driver needs


def sample_pairs(resolved: ResolvedJob, spec: Pairs, earlier: Sequence[int]) -> pl.DataFrame:
    """Sample the rows as `tokenize_states` takes them.

    `earlier` has the numbers of states that a run grew from.
    """
    job, vocabulary = resolved.job, resolved.vocabulary
    if spec.per_state > len(vocabulary.ids):
        raise InputError(
            f"pairs.per_state is more than the {len(vocabulary.ids)} tokens there are."
        )
    count = spec.states * spec.per_state * len(spec.target_lengths)
    needed = _BYTES_A_ROW * max(spec.states, min(count, job.limit or count))
    if needed > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"{count:,} pairs need {needed / GIB:,.0f} GiB or more, and this machine has "
            f"{memory / GIB:.0f}. Ask for fewer, or add --limit."
        )
    kept = sample_indices(count, job.limit, job.seed)
    rows = sample_corpus(spec, vocabulary, job.seed, earlier)[kept // spec.per_state]
    if spec.targets == "uniform":
        rows = rows.with_columns(
            y_ids=uniform_targets(kept, spec.per_state, vocabulary.ids, job.seed)
        )
    elif spec.targets in RANKED:
        rows = rows.with_columns(y_ids=pl.lit(None, IDS))
    elif spec.y:
        target = vocabulary.checked(spec.y, "pairs.y", vocabulary.encode_continuations)
        rows = rows.with_columns(y_ids=pl.lit(list(target), IDS))
    text: pl.Series | pl.Expr = NO_TEXT
    if not resolved.template.is_plain:  # a state that ends inside a character has no text
        text = vocabulary.decode_column(rows["x0_ids"])
        text = text.set(text.str.ends_with("\ufffd"), None)
    return rows.with_columns(
        *make_nulls(*ANY_COLUMNS, *CHOICE_COLUMNS, "messages", "prefill", "cells"),
        row=pl.Series(kept),
        x0=text,
        x0_is_ids=False,
        is_sampled=True,
        y=pl.lit(spec.y, pl.String),
        y_is_ids=spec.y is None,
    )
