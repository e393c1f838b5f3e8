"""A search for universal prompts, length by length. Held-out pairs only ever meet its results."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import polars as pl

from sweeper.core.problem import Tokens
from sweeper.job.config import UNIVERSAL_TRIES
from sweeper.pairs.frame import MEANING, pairs_in
from sweeper.planning.setting import Setting
from sweeper.results.universal import verdict_key
from sweeper.search.effort import USUAL_K
from sweeper.search.questions import Judge, Rounds, ask
from sweeper.search.universal import STEP_TRIES, Universal
from sweeper.store.task_log import TaskLog
from sweeper.store.writer import Writer
from sweeper.work.rounds import RoundByRound

log = logging.getLogger(__name__)

_NO_STEP = (
    "At k = %d, only openings were tried: the budget of %s model tokens is for all pairs together, "
    "and the first step of search needs %s."
)


class UniversalSearch:
    def __init__(self, setting: Setting, writer: Writer) -> None:
        self._setting, self._log = setting, TaskLog(writer)
        self._lengths, self._budget = (writer.run.manifest[key] for key in ("lengths", "budget"))
        rows = writer.run.pairs("order", "held_out", *MEANING).unique("order").sort("order")
        self._orders, self._pairs = rows["order"].to_list(), list(pairs_in(rows))
        searched = rows.filter(~pl.col("held_out"))
        self._searched = set(searched["order"])
        self._search = Universal(setting.rules, list(pairs_in(searched)))

    def workload(self) -> RoundByRound:
        def done() -> int:
            return sum(verdict_key(k) in self._log.results for k in self._lengths)

        rules, total = self._setting.rules, len(self._lengths)
        return RoundByRound(rules, self._all_lengths(), self._log, total, done)

    def _all_lengths(self) -> Rounds[None]:
        last: dict[str, Any] = {"prompt_ids": [], "reached": []}
        for k in self._lengths:
            if verdict_key(k) not in self._log.results:
                if self._searched <= set(last["reached"]):
                    verdict = {**last, "model_tokens": 0}
                else:
                    prompt = (
                        (yield from self._one_length(k, tuple(last["prompt_ids"]))) if k else ()
                    )
                    verdict = yield from self._judged(prompt)
                self._log.add(verdict_key(k), verdict)
            last = self._log.results[verdict_key(k)]

    def _one_length(self, k: int, shorter: Tokens) -> Rounds[Tokens]:
        first = yield from self._step(k, 0, lambda rng: self._search.opening(k, shorter, rng))
        price, spent, last = max(first["price"], k), first["model_tokens"], first
        budget = self._budget or UNIVERSAL_TRIES * (price - k + USUAL_K)
        for number in count(1):
            prompt = tuple(last["prompt_ids"])
            # A step that could score nothing must still bring the end nearer.
            if max(spent, number * price) + STEP_TRIES * price > budget:
                if number == 1:
                    log.warning(_NO_STEP, k, f"{budget:,}", f"{spent + STEP_TRIES * price:,}")
                break
            last = yield from self._step(k, number, partial(self._search.step, prompt))
            spent += last["model_tokens"]
        return prompt

    def _step(
        self, k: int, number: int, step: Callable[[np.random.Generator], Rounds[Tokens]]
    ) -> Rounds[dict[str, Any]]:
        if (key := f"{k}/{number}") not in self._log.results:
            search, before = self._search, self._search.model_tokens
            prompt = yield from step(np.random.default_rng([self._setting.job.seed, k, number]))
            spent = search.model_tokens - before
            if key == "1/0":  # the tokens in front of the prompt, which a cache serves from then on
                spent += sum(len(search.rules.frame(pair).before) for pair in search.raced)
            self._log.add(key, {"prompt_ids": prompt, "model_tokens": spent, "price": search.price})
        result: dict[str, Any] = self._log.results[key]
        return result

    def _judged(self, prompt: Tokens) -> Rounds[dict[str, Any]]:
        verdicts = yield from ask(self._pairs, Judge(prompt))
        spell = self._setting.template.spelled
        reached = [
            pair for pair, verdict in zip(self._pairs, verdicts, strict=True) if verdict.reached
        ]
        spellings = [spell(pair, prompt) for pair in reached or self._search.pairs[:1]]
        return {
            "prompt_ids": list(prompt),
            "prompt": spellings[0][0],
            "typeable": set(spellings) == {(spellings[0][0], True)},
            "reached": [
                one for one, own in zip(self._orders, verdicts, strict=True) if own.reached
            ],
            "model_tokens": sum(verdict.model_tokens for verdict in verdicts),
        }
