"""Whether a run that was encoded in an earlier way has the ids that today's encoding gives."""

import logging
from collections.abc import Sequence
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.data.pair_frame import PAIR_FIELDS
from sweeper.planning.plan import Plan, plan_from_folder, plan_from_source
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.planning.resume import find_changed_rows, keep_stored_rows
from sweeper.store import migrations
from sweeper.store.manifest import ENCODING_VERSION
from sweeper.store.reader import StoredRun

log = logging.getLogger(__name__)

_OTHER_TEMPLATE = "its template's fixed tokens or markers are not those that a new run has"


def plan_from_run(
    resolved: ResolvedJob,
    run: StoredRun,
    reads_source: bool,
    is_repeated: bool,
    records: Sequence[Any] | None = None,
) -> tuple[Plan, int]:
    """Plan a job that goes on from a run. Also returns the version of the plan's encoding."""
    version = run.manifest.encoding
    may_stay = migrations.was_encoded_whole(run.manifest) and not is_repeated
    if not reads_source:
        if version < ENCODING_VERSION and not may_stay:
            _check_ids(resolved, run)
        return plan_from_folder(resolved, run), version if may_stay else ENCODING_VERSION
    try:
        plan = plan_from_source(resolved, run.manifest, records)
    except InputError as error:
        if version < ENCODING_VERSION and may_stay:
            hint = f"To go on with the pairs as they are stored: sweeper run {run.folder}"
            raise InputError(f"{error} {hint}") from None
        raise
    if version == ENCODING_VERSION or not (difference := _find_other_ids(plan, run)):
        return plan, ENCODING_VERSION
    if not may_stay or plan.pair_count != run.pairs("row").height:
        raise _make_encoding_refusal(run, difference)
    log.warning(
        "%s goes on with the ids that it began with, though %s. For the ids that typing gives, "
        "start a new run.",
        run.folder,
        difference,
    )
    return plan_from_folder(resolved, run), version


def check_input_of_exploration(resolved: ResolvedJob, run: StoredRun) -> None:
    """Refuse an old exploration whose input may have had other ids."""
    # It stores no input, so one that was put together from pieces cannot be compared.
    if not migrations.was_encoded_whole(run.manifest) and not resolved.template.is_plain:
        raise _make_encoding_refusal(run, "each piece of its template was encoded by itself")


def _check_ids(resolved: ResolvedJob, run: StoredRun) -> None:
    if resolved.template.chat:
        resolved.template.chat.validate()
    if not resolved.template.is_current():
        raise _make_encoding_refusal(run, _OTHER_TEMPLATE)
    if not _is_in_doubt(resolved, run):
        return
    try:
        plan = plan_from_source(resolved, run.manifest)
        if not (difference := _find_other_ids(plan, run)):
            keep_stored_rows(plan, run)
            return
    except InputError as error:
        raise InputError(
            f"{run.folder} was encoded by an earlier release, and only the source of its pairs can "
            f"show that today's encoding agrees. Name it with --pairs FILE if it has moved. {error}"
        ) from None
    raise _make_encoding_refusal(run, difference)


def _is_in_doubt(resolved: ResolvedJob, run: StoredRun) -> bool:
    """Whether its text is of a kind on which the two encodings can differ."""
    template, spec = resolved.template, resolved.job.pairs
    return migrations.may_have_other_ids(
        run.manifest,
        run.pairs("x0", "y", "y_any"),
        has_text=bool(spec.file or spec.y),
        is_plain=template.is_plain,
        adds_space=template.vocabulary.adds_space,
        spell_reply=template.chat.reply if template.chat else None,
    )


def _find_other_ids(plan: Plan, run: StoredRun) -> str | None:
    """Say how the run's ids differ from today's for the same text. None if its rows were edited."""
    resolved = plan.resolved
    changed = find_changed_rows(plan, run)["row"]
    if changed.is_empty():
        return None if resolved.template.is_current() else _OTHER_TEMPLATE

    def letters(rows: pl.DataFrame) -> list[tuple[Any, ...]]:
        rows = rows.filter(pl.col("row").is_in(changed.implode()))
        targets = pl.coalesce(pl.col("y_any_ids").list.eval(pl.element().explode()), "y_ids")
        ids = rows.select(pl.concat_list("x0_ids", targets.fill_null([]))).to_series()
        text = resolved.vocabulary.decode_column(ids).str.replace_all(r"\s", "")
        return rows.select("row", "messages", "y_weights", text).rows()

    if not changed.is_in(plan.rows["row"].implode()).all() or not _is_in_doubt(resolved, run):
        return None
    if letters(plan.rows) != letters(run.pairs("row", *PAIR_FIELDS)):
        return None
    return f"today's encoding gives other ids for {len(changed):,} of its rows"


def _make_encoding_refusal(run: StoredRun, difference: str) -> InputError:
    can = "be resumed, but not grow or be repeated"
    can = can if migrations.was_encoded_whole(run.manifest) else "be read, but not go on"
    return InputError(
        f"{run.folder} was encoded by an earlier release, and {difference}. It can {can}. "
        "Start a new run from its job file or flags."
    )
