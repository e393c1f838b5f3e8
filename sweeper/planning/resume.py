"""Whether a job may go on with a stored run, and what it adds: more pairs, or a larger budget."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import polars as pl

from sweeper.config.record import make_job_identity, make_job_record, read_identity
from sweeper.core.errors import InputError
from sweeper.data.pair_frame import FRAME_COLUMNS, PAIR_FIELDS
from sweeper.model.fingerprint import behaves_as
from sweeper.model.source import shorten_fingerprint
from sweeper.planning.plan import Plan
from sweeper.planning.planner import plan_from_folder, plan_from_source
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.planning.sources import has_revision
from sweeper.store import migrations
from sweeper.store.budget import format_limit
from sweeper.store.columns import name_own_columns, to_parquet
from sweeper.store.manifest import ENCODING_VERSION, DifferentJob, Manifest, check_identity
from sweeper.store.reader import StoredRun

log = logging.getLogger(__name__)

JUDGE_SOURCE = "the hash of the judge's source"
_INPUT = ("x0_ids", "y_any_ids", "y_weights", "choices_ids", *FRAME_COLUMNS)

_OTHER_TEMPLATE = "its template's fixed tokens or markers are not those that a new run has"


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
        **({JUDGE_SOURCE: resolved.judge.source_hash} if resolved.judge else {}),
    }


def check_same_job(resolved: ResolvedJob, run: StoredRun | None, **kind_keys: Any) -> None:
    """Raise `DifferentJob` unless the job is the run's. Pairs are compared elsewhere, row by row.

    `kind_keys` are what this kind of run adds to the identity.
    """
    if run is None:
        return
    manifest, stored = run.manifest, read_identity(run.manifest)
    stored.pop("pairs", None)
    if resolved.facts.probe is not None and not manifest.model.in_memory:
        raise InputError(
            f"{run.folder} began with a model that was given by name, and a loaded one cannot be "
            "shown to be the same. Give the Searcher that name."
        )
    check_identity(run.folder, stored, make_identity(resolved, manifest) | kind_keys)
    if not behaves_as(vars(manifest.model), vars(resolved.facts)):
        raise DifferentJob(run.folder, "its model had other hooks or another configuration")
    if manifest.tokenizer != resolved.vocabulary.digest:
        raise DifferentJob(run.folder, "its tokenizer had other tokens")
    if manifest.layout != resolved.constraints.layout:
        raise DifferentJob(run.folder, "its input had other start tokens")


def check_budget(resolved: ResolvedJob, run: StoredRun, is_repeated: bool) -> None:
    """Refuse to add or remove a cap, to lower one, or to change one without naming it."""
    stored, wanted = run.manifest.budget, resolved.budget.limit
    if (stored is None) != (wanted is None):
        change = f"budget was {format_limit(stored)} and is now {format_limit(wanted)}"
        raise DifferentJob(run.folder, change)
    if not stored or not wanted or wanted == stored:
        return
    if resolved.job.budget is None:  # a raise cannot be taken back, so it must be meant
        raising = f", or --budget {wanted} to raise it" if wanted > stored else ""
        raise InputError(
            f"{run.folder} has a budget of {stored:,}, and this job gives none. Add --budget "
            f"{stored} to go on with it{raising}."
        )
    if wanted < stored and not is_repeated:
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
    judged = ["cells"] * bool(plan.resolved.judge)
    for name in ("y_ids", *_INPUT, *judged):  # one at a time, to spare memory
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


def renew_own_columns(run: StoredRun, plan: Plan) -> bytes | None:
    """Return the run's pairs with the user's columns that the plan adds or changes, if it has any."""
    stored = run.pairs(*run.own_columns) if run.own_columns else pl.DataFrame()
    columns = (plan.rows[name] for name in name_own_columns(plan.rows.columns))
    changed = [new for new in columns if new.name not in stored or not new.equals(stored[new.name])]
    return to_parquet(pl.read_parquet(run.pairs_file).with_columns(changed)) if changed else None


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
