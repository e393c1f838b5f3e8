"""Whether a job may go on with a stored run, and what it adds: more pairs, or a larger budget."""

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
from sweeper.store.budget import format_limit
from sweeper.store.manifest import DifferentJob, Manifest, check_identity
from sweeper.store.reader import StoredRun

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


def check_budget(resolved: ResolvedJob, run: StoredRun, is_repeated: bool) -> None:
    """Refuse to add or remove a cap, or to lower one. Only a repeat may ask for a lower one."""
    stored, wanted = run.manifest.budget, resolved.budget.limit
    if (stored is None) != (wanted is None):
        change = f"budget was {format_limit(stored)} and is now {format_limit(wanted)}"
        raise DifferentJob(run.folder, change)
    if not stored or not wanted or wanted >= stored:
        return
    if resolved.job.budget is None:
        raise InputError(
            f"{run.folder} has a budget of {stored:,}, and this job gives none. Add --budget "
            f"{stored} to go on with it."
        )
    if not is_repeated:
        raise InputError(
            f"{run.folder} has a budget of {stored:,}, so it cannot go below that. Give --budget "
            f"{stored} to go on with it. For the curve at {wanted:,}, repeat it in a new folder: "
            f"sweeper run {run.folder} --budget {wanted} --out OTHER"
        )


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
