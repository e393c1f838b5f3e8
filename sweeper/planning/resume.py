"""Whether a job may go on with a stored run, and what it adds: more pairs, or another budget."""

import logging
from dataclasses import asdict, replace
from typing import Any

import polars as pl

from sweeper.config.record import make_job_identity, make_job_record, read_identity
from sweeper.core.errors import InputError
from sweeper.data.pair_frame import FRAME_COLUMNS
from sweeper.model.fingerprint import behaves_as
from sweeper.model.source import shorten_fingerprint
from sweeper.planning.plan import Plan
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.planning.stored_model import has_revision
from sweeper.store.budget import Budget, BudgetSchedule, format_limit
from sweeper.store.completion import Completion
from sweeper.store.manifest import DifferentJob, Manifest, check_identity
from sweeper.store.reader import StoredRun
from sweeper.store.snapshot import Snapshot

log = logging.getLogger(__name__)

_INPUT = ("x0_ids", "y_any_ids", "y_weights", *FRAME_COLUMNS)


def make_identity(resolved: ResolvedJob, stored: Manifest | None) -> dict[str, Any]:
    """Return all that must match for a run to resume. The same weights may go by another name."""
    facts, tries = resolved.facts, resolved.ladder.tries
    model = f"{make_job_record(resolved.job)['model']} at {shorten_fingerprint(facts.fingerprint)}"
    if stored is not None and has_revision(facts, stored.model.revision):
        model = stored.identity["model"]
    return {
        "model": model,
        "dtype": resolved.dtype,
        "bos": resolved.template.has_start_tokens,
        "tries": tries and asdict(tries),
        **make_job_identity(resolved.job),
    }


def check_same_job(resolved: ResolvedJob, run: StoredRun | None, **kind_keys: Any) -> None:
    """Raise `DifferentJob` unless the job is the run's. Pairs are compared elsewhere, row by row.

    `kind_keys` are what this kind of run adds to the identity.
    """
    if run is None:
        return
    manifest, stored = run.manifest, read_identity(run.manifest)
    stored.pop("pairs", None)
    check_identity(run.folder, stored, make_identity(resolved, manifest) | kind_keys)
    if not behaves_as(vars(manifest.model), vars(resolved.facts)):
        raise DifferentJob(run.folder, "its model had other hooks or another configuration")
    if manifest.tokenizer != resolved.vocabulary.digest:
        raise DifferentJob(run.folder, "its tokenizer had other tokens")
    if manifest.layout != resolved.constraints.layout:
        raise DifferentJob(run.folder, "its input had other start tokens")


def check_budget(resolved: ResolvedJob, run: StoredRun) -> None:
    """Refuse to add or remove a cap, and to lower one that the job does not mention."""
    stored, wanted = run.manifest.budget, resolved.budget.limit
    if (stored is None) != (wanted is None):
        change = f"budget was {format_limit(stored)} and is now {format_limit(wanted)}"
        raise DifferentJob(run.folder, change)
    if stored and wanted and wanted < stored and resolved.job.budget is None:
        raise InputError(
            f"{run.folder} has a budget of {stored:,}, and this job gives none. Add --budget "
            f"{stored} to go on with it, or --budget {wanted} to lower it to the default."
        )


def plan_extension(
    run: StoredRun, budget: Budget, to_repeat: BudgetSchedule | None = None
) -> dict[str, Any]:
    """Return the manifest's new `budgets`, and as `extends` the curve to show until they are finished.

    A raise that is not finished can be taken back. A finished budget cannot, nor can the first.
    """
    old, shown = run.manifest.schedule, Completion(Snapshot(run)).shown
    new = to_repeat or old.end_at(budget)
    shared = old.count_shared_levels(new)
    least = shown.extent.levels if shown.is_finished else 1
    if shared < least:
        has = "has finished at" if shown.is_finished else "began with"
        raise InputError(
            f"{run.folder} {has} a budget of {old.limits[least - 1]:,}, so it cannot go below that. "
            f"For the curve at {budget.limit:,}: sweeper run {run.folder} --budget {budget.limit} "
            "--out OTHER"
        )
    if shared < len(old.levels):
        log.warning(
            "The budget was %s and is now %s. So that every pair has the same, what was searched "
            "under %s no longer counts.",
            old.format_limits(),
            new.format_limits(),
            format_limit(old.limits[-1]),
        )
    kept = replace(shown.extent, levels=min(shown.extent.levels, shared))
    return {"budgets": new.limits, "extends": kept}


def find_changed_rows(plan: Plan, run: StoredRun) -> pl.DataFrame:
    """Find each stored `row` that the plan lacks or gives other ids, and where it is `now`."""
    wanted = plan.rows
    kept = run.pairs("row").join(
        wanted.select("row").with_row_index("now"), on="row", how="left", maintain_order="left"
    )
    is_lost = kept["now"].is_null()
    for name in ("y_ids", *_INPUT):  # one at a time, to spare memory
        now = wanted[name].gather(kept["now"])
        changed = run.pairs(name)[name].ne_missing(now)
        is_lost |= changed & now.is_not_null() if name == "y_ids" else changed
    return kept.filter(is_lost)


def keep_stored_rows(plan: Plan, run: StoredRun) -> Plan:
    """Give the plan the targets that the run has ranked. It must hold all the run's rows."""
    if (lost := find_changed_rows(plan, run)).height:
        raise DifferentJob(run.folder, _explain_lost_rows(plan, run.pairs("row").height, lost))
    if not plan.ranks_targets:
        return plan
    ranked = plan.rows.join(
        run.pairs("row", "y_ids").rename({"y_ids": "ranked"}),
        on="row",
        how="left",
        maintain_order="left",
    )
    return replace(
        plan, rows=ranked.with_columns(y_ids=pl.coalesce("ranked", "y_ids")).drop("ranked")
    )


def _explain_lost_rows(plan: Plan, had: int, lost: pl.DataFrame) -> str:
    sampled = lost["now"].has_nulls() and plan.pair_count == plan.resolved.job.limit
    rule = (
        "With more to choose from, the limit draws another sample; raise it to keep every row"
        if sampled and plan.pair_count >= had
        else "A run can gain rows, but not lose or change them"
    )
    return (
        f"pairs was {had:,} rows and is now {plan.pair_count:,}, and {lost.height:,} of the old rows "
        f"are gone or changed, the first being row {lost['row'][0]} of the export. {rule}"
    )


def number_added_rows(run: StoredRun, pairs: pl.DataFrame) -> pl.DataFrame:
    """Renumber the pairs of a run that grows.

    `pairs` are numbered as a new run's. Attempts name their pair by `order`, so it must stay.
    """
    kept = run.pairs("row", "pair_id", "order", "growth")
    orders = kept.select("pair_id", "order").unique("pair_id")
    new = pl.when(pl.col("order").is_null()).then("place").rank("dense") + orders.height - 1
    return (
        pairs.rename({"order": "place"})
        .join(orders, on="pair_id", how="left", maintain_order="left")
        .join(kept.select("row", "growth"), on="row", how="left", maintain_order="left")
        .with_columns(
            order=pl.coalesce("order", new).cast(pl.UInt32),
            growth=pl.col("growth").fill_null(run.manifest.growth + 1),
        )
    )
