"""Checks a job against its model, before any weights are loaded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, Self

from sweeper.config.job import (
    DEFAULT_MARGINS,
    DEFAULT_MAX_K,
    LONGEST_FAST_K,
    Job,
)
from sweeper.config.job_file import load_job
from sweeper.config.record import find_local_paths, make_job_record
from sweeper.core.constraints import PromptConstraints
from sweeper.core.errors import InputError
from sweeper.core.privacy import is_local, public_path
from sweeper.core.problem import Tokens
from sweeper.execution.executor import ReplicaSpec
from sweeper.model.hardware import Footprint
from sweeper.model.in_memory import ModelDescription
from sweeper.model.judge import Judge
from sweeper.model.loading import EngineLoader
from sweeper.model.pretrained import ModelFacts, load_tokenizer
from sweeper.model.prompt_limits import make_constraints
from sweeper.model.replies import PairReader, make_goal
from sweeper.model.template import Template
from sweeper.model.vocabulary import Vocabulary
from sweeper.planning.ladder import make_ladder
from sweeper.planning.sources import find_model
from sweeper.search import ladders
from sweeper.search.effort import Tries
from sweeper.search.fast_ladder import FastLadder, count_recital_tokens
from sweeper.store.budget import Budget
from sweeper.store.manifest import Manifest, ModelRecord


@dataclass(frozen=True)
class ResolvedJob:
    """A job with every choice made that needs its model, whatever its pairs."""

    job: Job
    facts: ModelFacts
    dtype: str
    engine: str
    """The job's, except that `auto` is torch for a model with an adapter."""
    footprint: Footprint
    template: Template
    constraints: PromptConstraints
    ladder: ladders.Ladder
    budget: Budget
    defaults: Mapping[str, Any]
    """What the keys that the job left open stand for in this run. `job` has them filled in."""
    judge: Judge | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self.template.vocabulary

    @property
    def counts_tries(self) -> bool:
        """Whether each pair has at least the default's tries, however long it is."""
        tries = self.ladder.tries
        return bool(tries and self.budget.limit and self.budget.limit >= tries.budget)

    def fit_to_targets(self, longest_target: int) -> Self:
        """Set a `max_k` that is still open, as with no state, high enough to quote the longest text twice."""
        if self.job.max_k is not None:
            return self
        assert isinstance(self.ladder, FastLadder)
        positions = self.facts.shape.max_positions or math.inf
        goal = self.constraints.goal
        room = (
            positions
            - len(self.constraints.layout)
            - longest_target
            - goal.free_tokens
            - goal.then_stop
        )
        max_k = max(
            DEFAULT_MAX_K, int(min(count_recital_tokens(longest_target, 2), LONGEST_FAST_K, room))
        )
        return replace(
            self,
            job=self.job.model_copy(update={"max_k": max_k}),
            ladder=replace(self.ladder, max_k=max_k),
            defaults={**self.defaults, "max_k": max_k},
        )

    def measure_longest_input(self, fixed: int) -> int:
        """Add the longest prompt to `fixed`, the length of a pair's input and fed-back target."""
        return fixed + max(self.ladder.lengths)

    def explain_too_long(self, fixed: int) -> str | None:
        """Say why an input of `fixed` tokens does not fit the model, or return None if it does."""
        longest, limit = self.measure_longest_input(fixed), self.facts.shape.max_positions
        if limit is not None and longest + (self.job.engine == "vllm") > limit:
            what = "the state is too long: with the target and"
            what = "the text is too long: with" if self.template.is_alone else what
            return (
                f"{what} a prompt of {max(self.ladder.lengths)} it takes {longest} positions, and "
                f"the model has {limit}"
            )
        return None

    def make_loader(self, fixed: int, group: int | None) -> EngineLoader:
        longest, job = self.measure_longest_input(fixed), self.job
        no_room_to_sample = job.engine == "auto" and longest == self.facts.shape.max_positions
        engine = "torch" if no_room_to_sample else self.engine
        device = "cpu" if job.gpus == 0 else job.device
        return EngineLoader(self.facts, self.dtype, engine, device, group, longest, job.split)

    def make_replica_spec(self, fixed: int) -> ReplicaSpec:
        """Say what an executor must provide, for inputs of up to `fixed` tokens and a prompt."""
        job = self.job
        return ReplicaSpec(
            loader=self.make_loader(fixed, job.gpus),
            footprint=self.footprint,
            requested_engine=job.engine,
            device=job.device,
            gpus=job.gpus,
            replicas=job.replicas,
            address=job.address,
            runtime=job.runtime,
            run_name=job.out or "none",
        )

    def make_manifest_fields(self) -> dict[str, Any]:
        """Return the fields of a manifest that every kind of run takes from its job."""
        source, record = self.facts.source, make_job_record(self.job)
        base = public_path(source.name) if is_local(source.name) else source.name
        return {
            "job": record,
            "defaults": self.defaults,
            "local_paths": find_local_paths(self.job),
            "model": ModelRecord(
                name=record["model"],
                revision=self.facts.fingerprint,
                dtype=self.dtype,
                base=base if source.adapter else None,
                parameters=self.facts.shape.parameters,
                in_memory=self.facts.probe is not None,
                with_images=self.facts.with_images,
                probe=self.facts.probe,
                probe_tolerance=self.facts.probe_tolerance,
            ),
            "alphabet": len(self.constraints.alphabet.ids),
            "tokenizer": self.vocabulary.digest,
            "layout": self.constraints.layout,
            "stop_ids": self.constraints.goal.stop_ids,
            "reasoning": self.constraints.goal.reasoning,
            "whole_words": self.constraints.goal.whole_words,
            "template": self.template.record(),
            "lengths": self.ladder.lengths,
            "budget": self.budget.limit,
        }


def resolve_job(
    job: Job,
    stored: Manifest | None = None,
    loaded: ModelDescription | None = None,
    defaults: Mapping[str, Any] | None = None,
    default_tries: Tries | None = None,
) -> ResolvedJob:
    """Check a job against its model, and settle all that it leaves open. No weights are loaded.

    `stored` is the manifest of the run to be resumed, whose revision and layout then hold. A new
    run may take the `defaults` and `default_tries` of others, with which it is to be compared.
    """
    facts = loaded.facts if loaded else find_model(job, stored)
    tokenizer = loaded.tokenizer if loaded else load_tokenizer(facts.source)
    if facts.source.adapter and job.engine == "vllm":
        raise InputError("An adapter runs on the torch engine. For vLLM, merge it into its base.")
    dtype = facts.dtype(job.dtype)
    job, defaults = _fill_defaults(job, dtype, stored.defaults if stored else defaults)
    vocabulary = Vocabulary(tokenizer, facts.shape.embedding_rows, job.prompt)
    template = Template(job, vocabulary, stored.to_json() if stored else None)
    constraints = make_constraints(job, template)
    stops = stored.stop_ids if stored and stored.stop_ids else _find_stop_ids(facts, template)
    goal = make_goal(job, template, tuple(stops), facts.shape.embedding_rows, stored)
    judge = Judge.load(job)
    make_reader = partial(PairReader, template, judge) if goal.needs_text else None
    constraints = replace(constraints, goal=goal, make_reader=make_reader)
    ladder, budget = make_ladder(job, len(constraints.alphabet.ids), stored, default_tries)
    return ResolvedJob(
        job=job,
        facts=facts,
        dtype=dtype,
        engine="torch" if facts.source.adapter and job.engine == "auto" else job.engine,
        footprint=Footprint(facts.shape, dtype, job.split),
        template=template,
        constraints=constraints,
        ladder=ladder,
        budget=budget,
        defaults=defaults,
        judge=judge,
    )


def _fill_defaults(
    job: Job, dtype: str, earlier: Mapping[str, Any] | None
) -> tuple[Job, Mapping[str, Any]]:
    """Fill in the keys that the job leaves open, with what they meant when the run began."""
    # A wide margin would move a probability or a distance from the one that was asked for.
    is_narrow = job.goal.probability or job.goal.distance
    today: dict[str, Any] = {"min_margin": DEFAULT_MARGINS["float32" if is_narrow else dtype]}
    if job.goal.judge_name:  # its scores are not logits
        today["min_margin"] = 0.0
    if earlier is not None or not (
        job.asks_for_texts and job.strategy == "fast" and not job.ladder
    ):
        today["max_k"] = DEFAULT_MAX_K  # or else it waits for the texts
    filled = {
        key: value
        for key, value in {**today, **(earlier or {})}.items()
        if attrgetter(key)(job) is None
    }
    if not job.pairs.corpus:
        filled.pop("pairs.wrapped", None)
    return load_job(job, filled), filled if earlier is None else earlier


def _find_stop_ids(facts: ModelFacts, template: Template) -> Tokens:
    vocabulary = template.vocabulary
    ends = (vocabulary.tokenizer.eos_token_id, template.chat.end_of_turn if template.chat else None)
    return tuple(sorted(i for i in {*facts.decoding.stop_ids, *ends} if i in vocabulary.texts))
