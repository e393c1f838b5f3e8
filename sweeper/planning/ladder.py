"""A job's ladder and budget, with each rung of the user's own checked."""

import inspect
import os
from dataclasses import asdict, replace

from sweeper.config.job import DEFAULT_BUDGET, DEFAULT_TRIES, LADDER_BUDGET, Job, RungKeys
from sweeper.config.record import read_job
from sweeper.core.errors import InputError, format_suggestion
from sweeper.core.user_code import import_for_key
from sweeper.search import ladders
from sweeper.search.effort import Tries
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.methods.registry import BUILT_IN, JUDGED_AT_THE_END
from sweeper.store.budget import Budget
from sweeper.store.manifest import Manifest


def make_ladder(
    job: Job, alphabet_size: int, stored: Manifest | None, default_tries: Tries | None = None
) -> tuple[ladders.Ladder, Budget]:
    """Make the ladder and its budget. `stored` is the manifest of the run to be resumed."""
    if job.strategy == "paper":
        return ladders.PAPER, Budget(None)
    if job.ladder is None:
        ease = 3.0 if job.goal.avoid else 1.0  # any rival will do
        tries = _choose_tries(job, stored, default_tries or Tries(DEFAULT_BUDGET, DEFAULT_TRIES))
        ladder = FastLadder(
            alphabet_size, job.longest_fast_k, tries, ease=ease, compresses=job.asks_for_texts
        )
        # The bank knows nothing of what is likely, and does not help to say a whole text.
        if job.prompt.max_surprisal or job.asks_for_texts:
            ladder = replace(ladder, bank_budget=None)
        limit = job.budget or (tries.budget if tries else _read_default_budget(stored))
        return ladder, Budget.of(limit, asdict(tries) if tries else None)
    search_path = job.search_path and os.path.abspath(os.path.expanduser(job.search_path))
    for number, rung in enumerate(job.ladder):
        _check_rung(rung, f"ladder.{number}", search_path)
    rungs = tuple(ladders.Rung(**rung.model_dump()) for rung in job.ladder)
    endless = any(rung.budget is None and rung.method not in JUDGED_AT_THE_END for rung in rungs)
    budget = Budget(job.budget or (LADDER_BUDGET if endless else None))
    return ladders.ListedLadder(rungs, search_path), budget


def _choose_tries(job: Job, stored: Manifest | None, default: Tries) -> Tries | None:
    """Choose which budget, if any, stands for tries. A run keeps to what its first one meant."""
    if stored is not None and stored.budget is not None:
        kept = stored.identity.get("tries")
        return Tries(**kept) if kept else None
    return default if job.budget is None else None


def _read_default_budget(stored: Manifest | None) -> int:
    """A run that began with no budget keeps the one that it got."""
    if stored and stored.budget and read_job(stored).budget is None:
        return stored.budget
    return DEFAULT_BUDGET


def _check_rung(rung: RungKeys, key: str, search_path: str | None) -> None:
    if rung.method not in BUILT_IN and ":" not in rung.method:
        raise InputError(
            f"{key}: unknown method '{rung.method}'. {format_suggestion(rung.method, BUILT_IN)}"
        )
    search = BUILT_IN.get(rung.method) or import_for_key(key, rung.method, search_path)
    if not inspect.isgeneratorfunction(search):
        raise InputError(f"{key}: '{rung.method}' is not a generator function; a search yields.")
    signature = inspect.signature(search)
    try:
        signature.bind(None, **rung.params)
    except TypeError as error:
        known = list(signature.parameters)[1:]
        wrong = next((name for name in rung.params if name not in known), None)
        hint = format_suggestion(wrong, known) if wrong and known else ""
        raise InputError(f"{key}.params: '{rung.method}' {error}. {hint}".strip()) from None
    for name, value in rung.params.items() if rung.method in BUILT_IN else ():
        kind = type(signature.parameters[name].default)
        least = 1 if kind is int else 0
        if type(value) not in (kind, int if kind is float else kind) or value < least:
            number = "a whole number" if kind is int else "a number"
            wanted = "true or false" if kind is bool else f"{number}, {least} or more"
            raise InputError(f"{key}.params.{name} should be {wanted}; got {value!r}.")
