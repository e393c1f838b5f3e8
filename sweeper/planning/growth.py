"""A run's pairs may be added to, and never changed."""

from dataclasses import replace

import polars as pl

from sweeper.pairs.frame import FRAME_COLUMNS
from sweeper.planning.plan import Plan
from sweeper.store.manifest import DifferentJob
from sweeper.store.stored import StoredRun

_INPUT = ("x0_ids", "y_any_ids", "y_weights", *FRAME_COLUMNS)


def changed_rows(plan: Plan, run: StoredRun) -> pl.DataFrame:
    """The `row` of each that the plan lacks or gives other ids, and where it is `now`, if anywhere."""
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


def keeping_rows(plan: Plan, run: StoredRun) -> Plan:
    """The plan with the targets that the run has ranked. It must hold all the run's rows."""
    if (lost := changed_rows(plan, run)).height:
        raise DifferentJob(run.folder, _explained(plan, run.pairs("row").height, lost))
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


def _explained(plan: Plan, had: int, lost: pl.DataFrame) -> str:
    sampled = lost["now"].has_nulls() and plan.pair_count == plan.setting.job.limit
    rule = (
        "With more to choose from, the limit draws another sample; raise it to keep every row"
        if sampled and plan.pair_count >= had
        else "A run can gain rows, but not lose or change them"
    )
    return (
        f"pairs was {had:,} rows and is now {plan.pair_count:,}, and {lost.height:,} of the old rows "
        f"are gone or changed, the first being row {lost['row'][0]} of the export. {rule}"
    )


def grown(run: StoredRun, pairs: pl.DataFrame) -> pl.DataFrame:
    """`pairs` are numbered as a new run's. Attempts name their pair by `order`, so it must stay."""
    kept = run.pairs("row", "pair_id", "order", "growth")
    orders = kept.select("pair_id", "order").unique("pair_id")
    new = pl.when(pl.col("order").is_null()).then("place").rank("dense") + orders.height - 1
    return (
        pairs.rename({"order": "place"})
        .join(orders, on="pair_id", how="left", maintain_order="left")
        .join(kept.select("row", "growth"), on="row", how="left", maintain_order="left")
        .with_columns(
            order=pl.coalesce("order", new).cast(pl.UInt32),
            growth=pl.col("growth").fill_null(run.manifest["growth"] + 1),
        )
    )
