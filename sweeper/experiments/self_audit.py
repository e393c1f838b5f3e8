"""The audit that a sweep makes of itself, within a share of what its search has cost."""

import math
from dataclasses import replace

import polars as pl

from sweeper.config.job import LONGEST_FAST_K
from sweeper.experiments.audit import AuditExperiment
from sweeper.experiments.stages import borrow_bank
from sweeper.planning.ladder import make_ladder
from sweeper.planning.plan import Plan
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.results.audit import could_get_shorter, draw_sample
from sweeper.results.run import RunResults
from sweeper.search.bank import count_bank_tokens
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.ladders import CappedLadder
from sweeper.store.budget import Budget
from sweeper.store.manifest import AuditRecord

_AIMED_FACTOR, _MOST_FACTOR = 3, 10  # times what the run spent on a pair
_MOST_SAMPLED = 100
_LEAST_PASSES = 4


class SelfAuditExperiment(AuditExperiment):
    """Gives each sampled pair a few times its cost, to spend below the length that the run reached.

    The sample's size is fixed before it is drawn, and the factor after, so the allowance holds and
    a cheap pair is no likelier to be in it than a dear one.
    """

    def __init__(self, run: RunResults, resolved: ResolvedJob) -> None:
        self._run, self._resolved = run, resolved

    def validate(self) -> None:
        job, status = self._resolved.job, self._run.status()
        columns = ("row", "pair_id", "k", "proved_unreachable_k1", "model_tokens")
        self._rows = self._run.select_curve_rows(*columns)
        costs = self._rows.filter(could_get_shorter())["model_tokens"]
        if status["pending"] or status["failed"] or costs.is_empty():
            return
        allowance = self._choose_search(math.floor(job.audit * (status["model_tokens"] or 0)))
        count = allowance * len(costs) // (_AIMED_FACTOR * int(costs.sum()))
        drawn = draw_sample(self._rows, min(max(1, count), _MOST_SAMPLED), job.seed, least_misses=0)
        factor = min(_MOST_FACTOR, 100 * allowance // int(drawn["model_tokens"].sum()) / 100)
        caps = (drawn["model_tokens"] * factor).floor().cast(pl.Int64)
        self._pairs = self._copy_pairs(drawn)
        longest = Plan(self._resolved, self._pairs, []).fixed_tokens + 1
        if (caps.gather(drawn["row"].arg_sort()) < _LEAST_PASSES * longest).any():
            return
        ladder = self._resolved.ladder
        assert isinstance(ladder, FastLadder)
        self._ladders = {
            pair_id: CappedLadder(
                replace(ladder, max_k=min(k - 1, ladder.max_k) if k else ladder.max_k), cap
            )
            for pair_id, k, cap in zip(drawn["pair_id"], drawn["k"], caps, strict=True)
        }
        self._record = AuditRecord(factor=factor, of="cost")
        self._open_folder(self._name_folder(f"{len(drawn)}x{factor:g}cost"))

    def _choose_search(self, allowance: int) -> int:
        """Set the job to `fast`, with a token bank if it can have one. Returns what is left to spend."""
        resolved = borrow_bank(self._resolved, self._run.stored)
        alphabet, max_k = resolved.constraints.alphabet, max(resolved.ladder.lengths)
        search = {"strategy": "fast", "ladder": None, "budget": None, "retry_failed": True}
        numbers = {"seed": resolved.job.seed + 1, "max_k": min(max_k, LONGEST_FAST_K)}
        job = resolved.job.model_copy(update=search | numbers)
        price = 0 if alphabet.bank is not None else count_bank_tokens(len(alphabet.ids))
        has_bank = price <= allowance // 2
        ladder = make_ladder(job, len(alphabet.ids), None)[0]
        assert isinstance(ladder, FastLadder)
        ladder = replace(ladder, tries=None, bank_budget=0 if has_bank else None)
        self._resolved = replace(resolved, job=job, ladder=ladder, budget=Budget(None))
        return allowance - price * has_bank
