"""Raising and lowering a stored run's budget."""

import logging
from typing import Any

from sweeper.core.errors import InputError
from sweeper.planning.setting import Setting
from sweeper.store.budgets import ending_at, in_words, shared_levels
from sweeper.store.manifest import DifferentJob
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


def changed_budgets(run: StoredRun, budget: int | None, is_finished: bool) -> dict[str, Any]:
    """The manifest's `budgets` and `withdrawn`, for a job with this budget."""
    old, withdrawn = run.manifest["budgets"], run.manifest["withdrawn"]
    # Going back on a lowering that has not been carried through takes the old work up again.
    undone = [budgets for budgets in withdrawn if budgets[-1] == budget != old[-1]]
    new = undone[-1] if undone and not is_finished else ending_at(old, budget)
    withdrawn = [budgets for budgets in withdrawn if budgets != new]
    if shared_levels(old, new) < len(old):
        withdrawn.append(old)
        log.warning(
            "The budget was %s and is now %s. What was searched under the old one stays in the "
            "folder but does not count, so that every pair has had the same.",
            in_words(old),
            in_words(new),
        )
    return {"budgets": new, "withdrawn": withdrawn}
