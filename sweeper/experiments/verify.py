"""Verifying: a replay of a run's witnesses, perhaps at another precision. The run is not changed."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import polars as pl

from sweeper.config.job import DEFAULT_MARGINS
from sweeper.config.job_file import load_job
from sweeper.config.record import check_code_is_asked_for, restore_job_keys
from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.core.task import Work
from sweeper.data.pair_frame import PAIR_FIELDS, iter_pairs
from sweeper.data.reader import check_same_tokenizer
from sweeper.data.tables import Table
from sweeper.execution.stage import Stage, TaskList
from sweeper.experiments.base import Experiment
from sweeper.model.fingerprint import behaves_as
from sweeper.model.in_memory import describe_as_loaded
from sweeper.planning.request import check_model_is_here
from sweeper.planning.resolved_job import ResolvedJob, resolve_job
from sweeper.planning.resume import JUDGE_SOURCE
from sweeper.planning.sources import has_revision
from sweeper.results.curves import curve, list_points
from sweeper.results.findings import MissedWitness, Verification
from sweeper.results.run import RunResults
from sweeper.search.verdict import meets_goal, replay_prompt

log = logging.getLogger(__name__)

_VERDICTS: dict[str, Any] = {
    "row": pl.UInt32,
    "k": pl.Int32,
    "margin": pl.Float64,
    "holds": pl.Boolean,
}


@dataclass(frozen=True, slots=True)
class ReplayTask:
    """Replays one row with one prompt. Its work returns a row of `_VERDICTS`."""

    row: int
    pair: Pair
    prompt: Tokens

    @property
    def key(self) -> tuple[int, int]:
        return self.row, len(self.prompt)

    def count_tokens(self, constraints: PromptConstraints) -> int:
        return constraints.problem(self.pair, prompted=bool(self.prompt)).length(len(self.prompt))

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        problem = constraints.problem(self.pair, prompted=bool(self.prompt))
        replay = yield from replay_prompt(problem, self.prompt, constraints.min_margin)
        return *self.key, replay.margin, meets_goal(replay, self.prompt, constraints.min_margin)


class VerifyExperiment(Experiment[Verification]):
    """Replays each witness of a run.

    Every pair is also tried with no prompt, since another dtype has its own ε(0).
    """

    kind = "verify"

    def __init__(self, run: RunResults, overrides: Mapping[str, Any]) -> None:
        """`overrides` are job keys: the model, dtype and hardware to replay on."""
        self._run, self._overrides = run, overrides

    def validate(self) -> None:
        self._resolved = resolved = _resolve_replay_job(self._run, self._overrides)
        self._results = self._run.results()
        _check_tokenizer(self._run, self._results, resolved)
        constraints = self._restore_constraints()
        # In the order of their lengths, little is padded.
        tasks = sorted(
            self._make_tasks(constraints), key=lambda task: task.count_tokens(constraints)
        )
        longest = tasks[-1].count_tokens(constraints) if tasks else 1
        if longest > (resolved.facts.shape.max_positions or longest):
            raise InputError(f"The model has too few positions for an input of {longest} tokens.")
        self._replays = TaskList(constraints, "inputs replayed", tasks)
        self.replica_spec = resolved.make_replica_spec(longest)

    def stages(self) -> Iterator[Stage]:
        yield self._replays

    def result(self) -> Verification:
        run, results, resolved = self._run, self._results, self._resolved
        verdicts = pl.DataFrame(list(self._replays.results.values()), _VERDICTS, orient="row")
        witnesses = results.filter(pl.col("k").is_not_null())
        missed = witnesses.drop("margin").join(
            verdicts.filter(~pl.col("holds")), on=["row", "k"], maintain_order="left"
        )
        shortest = verdicts.filter("holds").group_by("row").agg(pl.min("k"))
        left = results.drop("k").join(shortest, on="row", how="left", maintain_order="left")
        finite = pl.when(pl.col("margin").is_finite()).then("margin")
        misses = missed.select("row", "pair_id", "k", "prompt_ids", "y", margin=finite)
        return {
            "model": resolved.job.model,
            "dtype": resolved.dtype,
            "goal": run.stored.describe_goal(),
            "witnesses": witnesses.height,
            "held": witnesses.height - missed.height,
            "missed": missed.height,
            "misses": cast(list[MissedWitness], misses.to_dicts()),
            "curve": list_points(curve(left.filter("in_curve"), run.curve()["k"].to_list())),
            "untried": run.status()["untried"],
        }

    def _restore_constraints(self) -> PromptConstraints:
        """Return the job's rules with the fixed tokens and the goal's tokens that the run had."""
        manifest, constraints = self._run.stored.manifest, self._resolved.constraints
        if manifest.layout is not None:
            constraints = replace(constraints, layout=manifest.layout)
        goal = constraints.goal
        return replace(
            constraints,
            goal=replace(
                goal,
                stop_ids=manifest.stop_ids or goal.stop_ids,
                reasoning=goal.reasoning and manifest.reasoning,
                whole_words=goal.whole_words and manifest.whole_words,
            ),
        )

    def _make_tasks(self, constraints: PromptConstraints) -> Iterator[ReplayTask]:
        is_replayed = pl.col("in_curve") & (pl.col("status") != "failed")
        rows = self._results.filter(is_replayed | pl.col("k").is_not_null())
        inputs = self._run.stored.pairs("row", *PAIR_FIELDS)
        pairs = iter_pairs(inputs.filter(pl.col("row").is_in(rows["row"].implode())))
        for row, pair, witness in zip(
            rows["row"], pairs, rows["prompt_ids"].to_list(), strict=True
        ):
            for prompt in {(), tuple(witness or ())}:
                if constraints.frame(pair).around(prompt):  # a model says nothing after no input
                    yield ReplayTask(row, pair, prompt)


def _resolve_replay_job(run: RunResults, overrides: Mapping[str, Any]) -> ResolvedJob:
    manifest, model = run.stored.manifest, run.stored.manifest.model
    keys: dict[str, Any] = {"bos": False, "engine": "torch"}
    keys["min_margin"] = DEFAULT_MARGINS["float32"]
    if manifest.is_imported:
        if "model" not in overrides:
            raise InputError(
                f"{run.location} was imported, and does not name its model: give --model."
            )
        return resolve_job(load_job(keys, overrides))
    stored = restore_job_keys(manifest)
    keys |= {"dtype": model.dtype, "goal": stored.get("goal", {})}
    # The default's room is there to be used up by other hardware or another precision.
    if stored["min_margin"] != DEFAULT_MARGINS[model.dtype]:
        keys["min_margin"] = stored["min_margin"]
    if "model" not in overrides:
        check_model_is_here(stored["model"], run.location)
        # Nothing else is taken from the folder, which must not switch on remote code.
        revision = stored["revision"] if model.in_memory else model.revision
        keys |= {"model": stored["model"], "revision": revision}
    keys["prompt"] = {"max_surprisal": stored["prompt"].get("max_surprisal")}
    if keys["goal"].get("judge"):  # the template decides how a reply is spelt for it
        keys |= {"prompt": stored["prompt"], "bos": stored["bos"]}
    check_code_is_asked_for(job := load_job(keys, overrides), overrides)
    resolved = resolve_job(job)
    if resolved.judge and resolved.judge.source_hash != manifest.identity.get(JUDGE_SOURCE):
        log.warning("This is not the judge that the run was made with: its source differs.")
    facts = describe_as_loaded(resolved.facts, model.dtype) if model.in_memory else resolved.facts
    if not (has_revision(facts, model.revision) and behaves_as(vars(model), vars(facts))):
        raise InputError(
            f"'{resolved.job.model}' is not the model that {run.location} was made with: it has "
            "other weights, or the run's had hooks. Name the run's own with --model. To try the "
            "witnesses on another, use 'sweeper transfer'."
        )
    return resolved


def load_decoder(runs: Sequence[RunResults], model: str) -> Callable[[pl.Series], pl.Series]:
    """Load a model's tokenizer to spell lists of ids. It must be that of every imported run."""
    resolved = resolve_job(load_job({"model": model, "bos": False}))
    for run in runs:
        if run.stored.manifest.is_imported:
            _check_tokenizer(run, run.results(), resolved)
    return resolved.vocabulary.decode_column


def _check_tokenizer(run: RunResults, results: pl.DataFrame, resolved: ResolvedJob) -> None:
    ids = pl.concat(results[name].explode() for name in ("x0_ids", "y_ids", "prompt_ids"))
    differs = run.stored.manifest.tokenizer not in (None, resolved.vocabulary.digest)
    if differs or (ids >= resolved.facts.shape.embedding_rows).any():
        raise InputError(
            f"The ids in {run.location} are not those of the model '{resolved.job.model}'."
        )
    table = Table(Path(run.location), results.select("x0", "x0_ids"), [])
    check_same_tokenizer(table, "x0", results["x0_ids"], resolved.vocabulary)
