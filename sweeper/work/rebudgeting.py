"""Raising and lowering a stored run's budget."""

import logging
from dataclasses import asdict, replace
from typing import Any

from sweeper.core.errors import InputError
from sweeper.planning.setting import Setting
from sweeper.results.progress import Progress
from sweeper.store.budgets import Budgets, ending_at, from_tag, in_words, shared_levels, tags
from sweeper.store.manifest import DifferentJob
from sweeper.store.snapshot import Snapshot
from sweeper.store.stored import StoredRun

log = logging.getLogger(__name__)


def check_budget(setting: Setting, run: StoredRun) -> None:
    stored, wanted = run.manifest["budget"], setting.budget
    if (stored is None) != (wanted is None):
        change = f"budget was {in_words([stored])} and is now {in_words([wanted])}"
        raise DifferentJob(run.folder, change)
    if wanted is not None and wanted < stored and setting.job.budget is None:
        raise InputError(
            f"{run.folder} has a budget of {stored:,}, and this job gives none. Add --budget "
            f"{stored} to go on with it, or --budget {wanted} to lower it to the default."
        )


def extension(run: StoredRun, budget: int | None, to_repeat: Budgets = ()) -> dict[str, Any]:
    """The manifest's new `budgets`, and what the curve is until they and any new rows are finished."""
    snapshot, old = Snapshot(run), run.manifest["budgets"]
    shown = Progress(snapshot).shown
    finished = shown.extent.levels if shown.is_finished else 0
    new = to_repeat or (old if budget == old[-1] else _changed(snapshot, budget, finished))
    if (shared := shared_levels(old, new)) < len(old):
        log.warning(
            "The budget was %s and is now %s. So that every pair has the same, what was searched "
            "under %s no longer counts. To undo this, stop the run and give that budget again.",
            *map(in_words, (old, new, old[-1:])),
        )
    kept = replace(shown.extent, levels=min(shown.extent.levels, shared))
    return {"budgets": new, "extends": asdict(kept) if kept.levels else None}


def _changed(snapshot: Snapshot, budget: int | None, finished: int) -> Budgets:
    """Of the ways to end at this budget that keep the finished levels, the one with most work done."""
    folder, old = snapshot.run.folder, snapshot.run.manifest["budgets"]
    spent = snapshot.tokens_by_tag()
    ways = [ending_at(old, budget), *(way for way in map(from_tag, spent) if way[-1] == budget)]
    if not (ways := [way for way in ways if shared_levels(old, way) >= finished]):
        raise InputError(
            f"{folder} has finished at a budget of {old[finished - 1]:,}, so it cannot go below that. "
            f"For the curve at {budget:,}: sweeper run {folder} --budget {budget} --out OTHER"
        )
    return max(ways, key=lambda way: sum(spent.get(tag, 0) for tag in tags(way)))
