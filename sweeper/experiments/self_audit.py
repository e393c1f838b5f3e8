"""The audit that a sweep makes of itself, within a share of what its search has cost."""

import logging
import math
from dataclasses import replace

import polars as pl

from sweeper.config.job import LONGEST_FAST_K
from sweeper.experiments.audit import AuditExperiment
from sweeper.experiments.bank_stage import borrow_bank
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

log = logging.getLogger(__name__)

_AIMED_FACTOR, _MOST_FACTOR = 3, 10  # times what the run spent on a pair
_MOST_SAMPLED = 100
_LEAST_PASSES = 4


class SelfAuditExperiment(AuditExperiment):
    """Gives each sampled pair a few times its cost, to spend below the length that the run reached.

    The sample's size is fixed before it is drawn, and the factor after, so that the allowance holds
    with no preference for cheap pairs.
    """

    def __init__(self, run: RunResults, resolved: ResolvedJob) -> None:
        self._run, self._resolved, self._seed = run, resolved, resolved.job.seed

    def validate(self) -> None:
        job, status = self._resolved.job, self._run.status()
        self._rows = self._run.read_outcome_rows()
        if (
            status["pending"]
            or status["failed"]
            or self._rows.filter(could_get_shorter()).is_empty()
        ):
            return
        swept = self._resolved
        allowance = self._choose_search(math.floor(job.audit * (status["model_tokens"] or 0)))
        drawn, factor = self._draw_affordable(allowance)
        self._pairs = self._copy_pairs(drawn)
        plan, drawn = Plan(swept, self._pairs, []), drawn.sort("row")
        caps = (drawn["model_tokens"] * factor).floor().cast(pl.Int64)
        # With less than the run spent, finding nothing would make the curve look tighter than it is.
        if factor < 1 or (caps < _LEAST_PASSES * (plan.fixed_tokens + 1)).any():
            log.info("The run is too small to pay for its own audit. 'sweeper audit' makes one.")
            return
        ladder, limit = self._resolved.ladder, swept.budget.limit
        assert isinstance(ladder, FastLadder)
        # A length's effort follows the budget and not the cost, so it too must grow by the factor.
        budgets = plan.compute_caps(limit) if limit else drawn["model_tokens"]
        shares = ladder.share * (budgets / drawn["model_tokens"]).clip(1)
        max_ks = (drawn["k"] - 1).fill_null(ladder.max_k).clip(upper_bound=ladder.max_k)
        self._ladders = {
            pair_id: CappedLadder(replace(ladder, max_k=max_k, share=share), cap)
            for pair_id, max_k, share, cap in zip(
                drawn["pair_id"], max_ks, shares, caps, strict=True
            )
        }
        self._record = AuditRecord(factor=factor, of="cost")
        self._open_folder(self._name_folder(f"{len(drawn)}x{100 * factor:.0f}percent"))

    def _draw_affordable(self, allowance: int) -> tuple[pl.DataFrame, float]:
        """Draw the sample, and say how many times its cost the allowance is."""
        candidates, seed = self._rows.filter(could_get_shorter()), self._seed
        affordable = (
            allowance * candidates["pair_id"].n_unique() // (_AIMED_FACTOR * _sum_costs(candidates))
        )
        count = min(max(2, affordable), _MOST_SAMPLED)
        while True:
            drawn = draw_sample(self._rows, count, seed, least_misses=0)
            factor = min(_MOST_FACTOR, 100 * allowance // _sum_costs(drawn) / 100)
            if factor >= 1 or count == 1:
                return drawn, factor
            count //= 2

    def _choose_search(self, allowance: int) -> int:
        """Set the job to `fast`, with a token bank if it can have one. Returns what is left to spend."""
        resolved = borrow_bank(self._resolved, self._run.stored)
        alphabet, max_k = resolved.constraints.alphabet, max(resolved.ladder.lengths)
        search = {"strategy": "fast", "ladder": None, "budget": None, "retry_failed": True}
        numbers = {"seed": resolved.job.seed + 1, "max_k": min(max_k, LONGEST_FAST_K)}
        job = resolved.job.model_copy(update=search | numbers)
        price = 0 if alphabet.bank is not None else count_bank_tokens(len(alphabet.ids))
        ladder = make_ladder(job, len(alphabet.ids), None)[0]
        assert isinstance(ladder, FastLadder)
        has_bank = price <= allowance // 2 and ladder.bank_budget is not None
        ladder = replace(ladder, tries=None, bank_budget=0 if has_bank else None)
        self._resolved = replace(resolved, job=job, ladder=ladder, budget=Budget(None))
        return allowance - price * has_bank


def _sum_costs(rows: pl.DataFrame) -> int:
    """Equal pairs are searched once."""
    return int(rows.unique("pair_id")["model_tokens"].sum())
