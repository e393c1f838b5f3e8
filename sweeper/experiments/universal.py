"""Universal prompts: for each length, one prompt that reaches as many pairs as it can."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import polars as pl

from sweeper.config.job import LONGEST_FAST_K, UNIVERSAL_TRIES, Job
from sweeper.config.job_file import load_job
from sweeper.config.record import read_identity
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.data.pair_frame import PAIR_FIELDS, iter_pairs
from sweeper.execution.stage import RoundsStage, Stage
from sweeper.experiments.base import Experiment
from sweeper.experiments.stages import rank_targets
from sweeper.planning.plan import Plan, describe_targets
from sweeper.planning.planner import plan_from_source
from sweeper.planning.request import RunRequest, require_out
from sweeper.planning.resolved_job import ResolvedJob, resolve_job
from sweeper.planning.resume import check_same_job, keep_stored_rows, make_identity, plan_from_run
from sweeper.results.universal import DIRECTORY, UniversalResults, make_verdict_key
from sweeper.search.effort import USUAL_K
from sweeper.search.fast_ladder import list_rungs
from sweeper.search.pair_requests import Rounds, Verify, request_for_each
from sweeper.search.universal import STEP_TRIES, UniversalOptimiser
from sweeper.store.columns import to_parquet
from sweeper.store.directory import RunDirectory, Writer
from sweeper.store.folder import open_folder
from sweeper.store.manifest import ENCODING_VERSION, DifferentJob
from sweeper.store.reader import StoredRun, read_manifest
from sweeper.store.task_log import TaskLog

log = logging.getLogger(__name__)

DEFAULT_HOLDOUT = 0.3
_LAST_LENGTH_FACTOR = 4  # the others hand their prompts on, and so go on being searched
_SHAPES_THE_INPUT = ("model", "bos", "prompt.placement", "prompt.template", "prompt.chat_options")
_NO_STEP = (
    "At k = %d, only openings were tried: the budget of %s model tokens is for all pairs together, "
    "and the first step of search needs %s."
)


class UniversalExperiment(Experiment[UniversalResults]):
    """Given a sweep's folder, it goes into a folder inside that one."""

    kind = "universal"

    def __init__(self, request: RunRequest, holdout: float | None = None) -> None:
        """`holdout` is the share of states to keep from the search: by default, the stored run's."""
        self._request, self._given_holdout = request, holdout

    def validate(self) -> None:
        request, job, out = self._request, self._request.job, require_out(self._request.job)
        if job.prompt.is_alone:
            raise InputError("A universal prompt needs states, and the placement 'alone' has none.")
        if (there := read_manifest(open_folder(out))) and there.is_sweep:
            out = f"{out.rstrip('/')}/{DIRECTORY}"
        self.directory = RunDirectory(out, self.kind)
        resumed = self.directory.stored
        basis = resumed or request.origin
        self._holdout = self._choose_holdout(basis)
        self._budget = job.budget or (resumed.manifest.budget if resumed else None)
        # A sweep's budget is for a pair, and has no bearing here.
        stored = basis.manifest.update({"budget": None}) if basis else None
        self._resolved = resolved = resolve_job(_drop_ladder(job), stored, request.loaded)
        self._kind_keys = {"targets": describe_targets(job), "holdout": self._holdout}
        self._kind_keys |= {"budget": self._budget, "tries": None}
        if request.origin is not None:
            _check_inputs_fit(resolved, request.origin)
        check_same_job(resolved, resumed, **self._kind_keys)
        self._plan, self._encoding = self._make_plan(basis, resumed)
        self.replica_spec = resolved.make_replica_spec(self._plan.longest_pair)
        self.warnings = self._plan.warnings

    def stages(self) -> Iterator[Stage]:
        yield (ranking := rank_targets(self._plan))
        self._save(ranking.results)
        self._saved = self.writer.run
        yield UniversalSearch(self._resolved, self.writer).make_stage()

    def result(self) -> UniversalResults:
        return UniversalResults(self._saved)

    def _choose_holdout(self, basis: StoredRun | None) -> float:
        if (holdout := self._given_holdout) is None:
            holdout = (basis.manifest.identity if basis else {}).get("holdout", DEFAULT_HOLDOUT)
        if not isinstance(holdout, int | float) or not 0 <= holdout < 1:
            raise InputError(f"--holdout is a share, from 0 to below 1; got {holdout!r}.")
        return holdout

    def _make_plan(self, basis: StoredRun | None, resumed: StoredRun | None) -> tuple[Plan, int]:
        """Return the plan, and the version of the encoding that it is in."""
        request = self._request
        if basis is None or (resumed is None and request.reads_source):
            return plan_from_source(self._resolved, None, request.records), ENCODING_VERSION
        reads_source = request.origin is None or request.reads_source
        plan, encoding = plan_from_run(
            self._resolved, basis, reads_source, resumed is None, request.records
        )
        if resumed is not None:
            plan = keep_stored_rows(plan, resumed)
            if (had := resumed.pairs("row").height) != plan.pair_count:
                change = f"pairs was {had:,} rows and is now {plan.pair_count:,}"
                raise DifferentJob(resumed.folder, change)
        return plan, encoding

    def _save(self, ranked: Mapping[Tokens, list[int]]) -> None:
        resolved, resumed, pairs = self._resolved, self.writer.stored, None
        if resumed is None:
            pairs = to_parquet(
                _hold_out(self._plan.pairs(ranked), self._holdout, resolved.job.seed)
            )
        identity = make_identity(resolved, resumed.manifest if resumed else None)
        fields = {
            "identity": identity | self._kind_keys,
            "lengths": [0, *list_rungs(resolved.job.longest_fast_k)],
            "budget": self._budget,
            "encoding": self._encoding,
            "dataset_commit": self._plan.dataset_commit,
        }
        self.writer.save(resolved.make_manifest_fields() | fields, pairs)


class UniversalSearch:
    """Searches length by length, and logs each step. Held-out pairs only ever meet its results."""

    def __init__(self, resolved: ResolvedJob, writer: Writer) -> None:
        self._resolved, self._log = resolved, TaskLog(writer)
        self._lengths, self._budget = writer.run.manifest.lengths, writer.run.manifest.budget
        rows = writer.run.pairs("order", "held_out", *PAIR_FIELDS).unique("order").sort("order")
        self._orders, self._pairs = rows["order"].to_list(), list(iter_pairs(rows))
        searched = rows.filter(~pl.col("held_out"))
        self._searched = set(searched["order"])
        self._search = UniversalOptimiser(resolved.constraints, list(iter_pairs(searched)))

    def make_stage(self) -> Stage:
        def count_done() -> int:
            return sum(make_verdict_key(k) in self._log.results for k in self._lengths)

        constraints, total = self._resolved.constraints, len(self._lengths)
        return RoundsStage(
            constraints, "lengths", self._search_all_lengths(), total, count_done, self._log.commit
        )

    def _search_all_lengths(self) -> Rounds[None]:
        last: dict[str, Any] = {"prompt_ids": [], "reached": []}
        for k in self._lengths:
            if make_verdict_key(k) not in self._log.results:
                if self._searched <= set(last["reached"]):
                    verdict = {**last, "model_tokens": 0}
                else:
                    prompt = (
                        (yield from self._search_length(k, tuple(last["prompt_ids"]))) if k else ()
                    )
                    verdict = yield from self._judge(prompt)
                self._log.add(make_verdict_key(k), verdict)
            last = self._log.results[make_verdict_key(k)]

    def _search_length(self, k: int, shorter: Tokens) -> Rounds[Tokens]:
        first = yield from self._take_step(k, 0, lambda rng: self._search.opening(k, shorter, rng))
        price, spent, last = max(first["price"], k), first["model_tokens"], first
        tries = UNIVERSAL_TRIES * (_LAST_LENGTH_FACTOR if k == self._lengths[-1] else 1)
        budget = self._budget or tries * (price - k + USUAL_K)
        for number in count(1):
            prompt = tuple(last["prompt_ids"])
            # A step that could score nothing must still bring the end nearer.
            if max(spent, number * price) + STEP_TRIES * price > budget:
                if number == 1:
                    log.warning(_NO_STEP, k, f"{budget:,}", f"{spent + STEP_TRIES * price:,}")
                break
            last = yield from self._take_step(k, number, partial(self._search.step, prompt))
            spent += last["model_tokens"]
        return prompt

    def _take_step(
        self, k: int, number: int, step: Callable[[np.random.Generator], Rounds[Tokens]]
    ) -> Rounds[dict[str, Any]]:
        if (key := f"{k}/{number}") not in self._log.results:
            search, before = self._search, self._search.model_tokens
            prompt = yield from step(np.random.default_rng([self._resolved.job.seed, k, number]))
            spent = search.model_tokens - before
            if key == "1/0":  # the tokens in front of the prompt, which a cache serves from then on
                spent += sum(len(search.constraints.frame(pair).before) for pair in search.raced)
            self._log.add(key, {"prompt_ids": prompt, "model_tokens": spent, "price": search.price})
        result: dict[str, Any] = self._log.results[key]
        return result

    def _judge(self, prompt: Tokens) -> Rounds[dict[str, Any]]:
        verdicts = yield from request_for_each(self._pairs, Verify(prompt))
        spell = self._resolved.template.spelled
        reached = [
            pair for pair, verdict in zip(self._pairs, verdicts, strict=True) if verdict.reached
        ]
        spellings = [spell(pair, prompt) for pair in reached or self._search.pairs[:1]]
        return {
            "prompt_ids": list(prompt),
            "prompt": spellings[0][0],
            "typeable": set(spellings) == {(spellings[0][0], True)},
            "reached": [
                order
                for order, verdict in zip(self._orders, verdicts, strict=True)
                if verdict.reached
            ],
            "model_tokens": sum(verdict.model_tokens for verdict in verdicts),
        }


def _check_inputs_fit(resolved: ResolvedJob, origin: StoredRun) -> None:
    # A folder holds its pairs as token ids, already laid out around the prompt.
    theirs, ours = read_identity(origin.manifest), make_identity(resolved, origin.manifest)
    for key in _SHAPES_THE_INPUT:
        if theirs[key] != ours[key]:
            raise InputError(
                f"The pairs of {origin.folder} were made with another '{key}'. To change that, "
                "start from a job file, or from flags alone."
            )


def _drop_ladder(job: Job) -> Job:
    if job.ladder or job.strategy != "fast":
        log.warning("Universal prompts have a search of their own; the job's ladder is not used.")
    longest = max(rung.k for rung in job.ladder) if job.ladder else job.longest_fast_k
    return load_job(
        job, {"strategy": "fast", "max_k": min(longest, LONGEST_FAST_K), "budget": None}
    )


def _hold_out(pairs: pl.DataFrame, share: float, seed: int) -> pl.DataFrame:
    """Add the column `held_out`. Whole states are drawn, and their targets have no say in which."""
    states = pairs["state_id"].unique().sort()
    if share and len(states) < 2:
        raise InputError("All pairs have the same state, so none can be held out. Add --holdout 0.")
    count = min(max(1, round(share * len(states))), len(states) - 1) if share else 0
    drawn = states.gather(np.random.default_rng([seed, 3]).permutation(len(states))[:count])
    return pairs.with_columns(held_out=pl.col("state_id").is_in(drawn.implode()))
