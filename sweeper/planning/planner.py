"""Reads or samples a job's pairs, and checks them against its model and budget."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sweeper.config.job import EXAM_TARGETS, Job, Pairs
from sweeper.config.record import read_job
from sweeper.core.errors import InputError
from sweeper.core.files import kind_of
from sweeper.data.alternatives import alternatives
from sweeper.data.header import NoHeader
from sweeper.data.hf_datasets import NotACorpus, read_records
from sweeper.data.pair_frame import PAIR_FIELDS, sample_rows
from sweeper.data.reader import read_pairs_file
from sweeper.data.tables import MAX_BYTES
from sweeper.data.target_text import encode_targets
from sweeper.data.tokenize import Refusal, tokenize_states
from sweeper.planning import warnings
from sweeper.planning.plan import Plan
from sweeper.planning.resolved_job import ResolvedJob, resolve_job
from sweeper.planning.sampling import NO_TEXT, sample_pairs
from sweeper.planning.sources import pin_dataset
from sweeper.planning.validate_rows import (
    check_apostrophes,
    check_targets,
    check_targets_follow_thinking,
    check_text_beside_ids,
    check_thinking_ends,
)
from sweeper.store.columns import PAIR_COLUMNS, name_own_columns
from sweeper.store.manifest import Manifest
from sweeper.store.reader import StoredRun

Side = str | Sequence[int]
"""Text, or token ids."""


def make_plan(job: Job) -> Plan:
    """Resolve a job, read or sample its pairs, and log the warnings."""
    plan = plan_from_source(resolve_job(job))
    warnings.log_all(plan.warnings)
    return plan


def plan_from_source(
    resolved: ResolvedJob, stored: Manifest | None = None, records: Sequence[Any] | None = None
) -> Plan:
    """Read the job's table of pairs, or sample its corpus.

    `stored` is the manifest of the run to be resumed, whose sample of states is then added to.
    """
    job, spec = resolved.job, resolved.job.pairs
    if spec.file is not None:
        return plan_from_table(resolved, records)
    if not spec.dataset:
        return _plan_from_corpus(resolved, spec, stored)
    dataset, refusal = pin_dataset(spec.dataset, stored), None
    if not (spec.columns or spec.targets in EXAM_TARGETS or job.prompt.is_alone):
        try:
            plan = _plan_from_corpus(resolved, spec.model_copy(update={"dataset": dataset}), stored)
            return replace(plan, dataset_commit=dataset.revision)
        except NotACorpus as error:
            refusal = error
    if spec.sampling_keys or dataset.column != "text":
        key = next(iter(spec.sampling_keys), "dataset.column")
        raise InputError(
            f"{refusal or ''} pairs.{key} is for a corpus, and not a table of pairs.".lstrip()
        )
    records = read_records(dataset, MAX_BYTES)
    try:
        return replace(plan_from_table(resolved, records), dataset_commit=dataset.revision)
    except InputError as error:
        if refusal is None or not isinstance(error, NoHeader):
            raise
        raise InputError(f"{refusal} Nor is it a table of pairs: {error}") from None


def plan_from_table(
    resolved: ResolvedJob, records: Sequence[Any] | None, keeps_all: bool = False
) -> Plan:
    """Read the `records`, or with none the job's file. With `keeps_all`, each row keeps its cells."""
    job, is_judged = resolved.job, bool(resolved.judge)
    rows, table = read_pairs_file(job.pairs, resolved.template, records, is_judged, keeps_all)
    rows = sample_rows(rows.with_row_index("row"), job.limit, job.seed)
    plan = _plan_from_rows(resolved, rows.with_columns(source=NO_TEXT), table.error)
    unread = [] if keeps_all else warnings.warn_of_ignored_columns(table)
    return replace(plan, warnings=[*unread, *plan.warnings])


def _plan_from_corpus(resolved: ResolvedJob, spec: Pairs, stored: Manifest | None) -> Plan:
    if resolved.job.prompt.is_alone:
        raise InputError(
            "With the placement 'alone' there are no states. Give the texts: --pairs FILE."
        )
    same_lengths = stored and read_job(stored).pairs.lengths == spec.lengths
    earlier = [n for n in stored.states if n < spec.states] if stored and same_lengths else []
    rows = sample_pairs(resolved, spec, earlier)
    plan = _plan_from_rows(resolved, rows, _refuse_by_source(rows))
    return replace(plan, states=[*earlier, spec.states])


def plan_from_folder(resolved: ResolvedJob, run: StoredRun) -> Plan:
    """Take the pairs that a run has stored."""
    rows = run.pairs("row", "source", *PAIR_FIELDS, *run.own_columns)
    plan = Plan(resolved, rows, run.manifest.states, dataset_commit=run.manifest.dataset_commit)
    return _check_lengths(plan, _refuse_by_source(rows))


def plan_of_one(
    resolved: ResolvedJob,
    x0: Side,
    y: Side | Sequence[Side] | None,
    weights: Sequence[float] | None = None,
    choices: Sequence[str] | None = None,
) -> Plan:
    """Plan a single pair, or with no `y` a single state."""
    vocabulary = resolved.vocabulary
    if choices is not None and not (
        isinstance(choices, list) and all(isinstance(text, str) for text in choices)
    ):
        raise InputError(f"The choices should be a list of texts; got {choices!r:.60}.")
    listed: dict[str, Any] = {"y_weights": weights}
    first: Any = y
    if not isinstance(y, str | None) and len(y) and not isinstance(y[0], int | np.integer):
        first, listed["y_any" if isinstance(y[0], str) else "y_any_ids"] = y[0], list(y)
    row: dict[str, Any] = {"row": 0, "source": None, "is_sampled": False, "choices": choices}
    row |= dict.fromkeys(("messages", "prefill", "cells", "choices_ids"))
    row |= alternatives(listed, vocabulary)
    sides = {
        "x0": (x0, "The state x0", resolved.template.encode_states),
        "y": (first, "The target y", vocabulary.encode_continuations),
    }
    if resolved.template.is_alone:
        if len(x0):
            raise InputError("With the placement 'alone' there is no state; leave x0 empty.")
        del sides["x0"]
        row |= {"x0": "", "x0_is_ids": True, "x0_ids": []}
    if resolved.judge and not (y is not None and len(y)):
        del sides["y"]
        row |= {"y": "", "y_is_ids": True, "y_ids": []}
    for name, (given, what, encode) in sides.items():
        row[name], row[f"{name}_is_ids"] = (
            (given, False) if isinstance(given, str) else (None, True)
        )
        row[f"{name}_ids"] = (
            None if given is None else list(vocabulary.checked(given, what, encode))
        )
    rows = pl.DataFrame([row], {name: PAIR_COLUMNS.get(name, pl.Boolean) for name in row})
    verb = "explore this state" if y is None else "search this pair"
    return _plan_from_rows(resolved, rows, lambda _, why: InputError(f"Cannot {verb}: {why}."))


def _refuse_by_source(rows: pl.DataFrame) -> Refusal:
    def refusal(row: int, problem: str) -> InputError:
        source = rows.filter(row=row)["source"][0]
        return InputError(f"The pair at {source or f'row {row} of the export'}: {problem}.")

    return refusal


def _plan_from_rows(resolved: ResolvedJob, rows: pl.DataFrame, refusal: Refusal) -> Plan:
    template, goal = resolved.template, resolved.constraints.goal
    if kind_of(Path(resolved.job.pairs.file or "")) == ".csv":
        check_apostrophes(rows, refusal)
    rows = tokenize_states(rows, template, refusal)
    check_text_beside_ids(rows, template, refusal)
    rows = encode_targets(rows, template, goal, refusal)
    check_targets(rows, goal, refusal)
    check_targets_follow_thinking(rows, template, refusal)
    check_thinking_ends(rows, goal, refusal)
    resolved = resolved.fit_to_targets(int(rows["y_ids"].list.len().fill_null(1).to_numpy().max()))
    kept = rows.with_columns(x0="typed")[
        ["row", "source", *PAIR_FIELDS, *name_own_columns(rows.columns)]
    ]
    plan = Plan(
        resolved, kept, [resolved.job.pairs.states], warnings.warn_of_odd_rows(resolved, rows)
    )
    return _check_lengths(plan, refusal)


def _check_lengths(plan: Plan, refusal: Refusal) -> Plan:
    sizes, resolved = plan.fixed_tokens, plan.resolved
    if refused := [size for size in sizes.unique() if resolved.explain_too_long(size)]:
        first = sizes.is_in(refused).arg_true()[0]
        raise refusal(plan.rows["row"][first], str(resolved.explain_too_long(sizes[first])))
    costs, budget = plan.replay_tokens, resolved.budget.limit
    if (
        budget is not None
        and not resolved.counts_tries
        and len(dear := (costs > budget).arg_true())
    ):
        problem = f"the budget of {budget} is less than one pass over its {costs[dear[0]]} tokens"
        raise refusal(plan.rows["row"][dear[0]], problem)
    more = [
        *warnings.warn_of_idle_raise(resolved, plan.compute_caps),
        *warnings.warn_of_small_budget(resolved, costs),
        *warnings.warn_of_generation_settings(resolved),
        *warnings.warn_of_short_prompts(resolved, plan.rows),
    ]
    return replace(plan, warnings=[*plan.warnings, *more])
