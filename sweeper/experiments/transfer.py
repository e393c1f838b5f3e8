"""Transfer: a run's witnesses, as text, on another model, beside prompts that were found for other pairs."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from sweeper.config.job_file import load_job
from sweeper.config.record import check_code_is_asked_for, make_job_record, read_job
from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.core.spelling import BROKEN
from sweeper.core.task import Work
from sweeper.data.target_text import encode_texts
from sweeper.execution.stage import Stage
from sweeper.experiments.base import Experiment
from sweeper.experiments.stages import LoggedTaskList
from sweeper.planning.resolved_job import ResolvedJob, resolve_job
from sweeper.planning.resume import check_same_job, make_identity
from sweeper.results.run import RunResults
from sweeper.results.transfer import DIRECTORY, Transfer, TransferFindings
from sweeper.search.trial import try_input
from sweeper.store.columns import digest
from sweeper.store.directory import RunDirectory
from sweeper.store.task_log import TaskLog

if TYPE_CHECKING:
    from sweeper.model.in_memory import ModelDescription

_LAYOUT_KEYS = {"placement", "template", "prefill", "chat_options"}
_TEXTS = ("x0", "y", "y_any", "y_weights", "choices", "messages", "prefill")
_IDS = ("y_ids", "y_any_ids", "choices_ids")
_LOOKED_AT = 64  # other witnesses, for one whose target is another


@dataclass(frozen=True, slots=True)
class TransferTask:
    """One witness. Its work returns whether each of its inputs meets the goal, and the cost."""

    key: int
    pair: Pair | None
    """None where this model cannot be asked the same."""
    inputs: Mapping[str, Tokens]
    """With no prompt, with the witness, and with the control if it has one."""

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        outcome: dict[str, Any] = {"is_asked": self.pair is not None, "model_tokens": 0}
        for name, ids in self.inputs.items():
            if self.pair and not outcome.get("already"):
                replay = yield from try_input(constraints, self.pair, ids)
                outcome[name] = replay.holds
                outcome["model_tokens"] += replay.model_tokens
        return outcome


class TransferExperiment(Experiment[TransferFindings]):
    """It lies in a folder inside the run's, named after the model and the run's results."""

    kind = "transfer"

    def __init__(
        self,
        run: RunResults,
        overrides: Mapping[str, Any],
        loaded: "ModelDescription | None" = None,
    ) -> None:
        """`overrides` are job keys: the model, and its dtype and hardware."""
        self._run, self._overrides, self._loaded = run, overrides, loaded

    def validate(self) -> None:
        run, self._witnesses = self._run, _read_witnesses(self._run)
        job = read_job(run.stored.manifest)
        keys: dict[str, Any] = {
            "prompt": job.prompt.model_dump(include=_LAYOUT_KEYS),
            "goal": job.goal.model_dump(),
        }
        keys |= {"bos": job.bos, "seed": job.seed, "max_k": 1}
        check_code_is_asked_for(job := load_job(keys, self._overrides), self._overrides)
        resolved = resolve_job(job, None, self._loaded)
        identity = make_identity(resolved, None) | {"probe": resolved.facts.probe is not None}
        name = re.sub(r"[^A-Za-z0-9-]+", "_", make_job_record(job)["model"].rpartition("/")[2])
        hashed = digest(
            json.dumps(
                [identity, resolved.facts.probe and np.round(resolved.facts.probe, 2).tolist()]
            ).encode()
        )
        self.directory = RunDirectory(
            run.name_derived_run(DIRECTORY, f"{name[:60]}-{hashed[:8]}"), self.kind
        )
        self._resolved = resolved = (
            resolve_job(job, manifest, self._loaded)
            if (manifest := self.directory.manifest)
            else resolved
        )
        if resolved.template.chat:
            resolved.template.chat.validate()
        self._identity = make_identity(resolved, manifest) | {"witnesses": self._witnesses.height}
        check_same_job(resolved, self.directory.stored, witnesses=self._witnesses.height)
        has_same_ids = run.stored.manifest.tokenizer == resolved.vocabulary.digest
        self._tasks = list(_make_tasks(resolved, self._witnesses, has_same_ids))
        lengths = (
            _count_positions(resolved, task.pair, task.inputs) for task in self._tasks if task.pair
        )
        self.replica_spec = resolved.make_replica_spec(max(lengths, default=1))

    def stages(self) -> Iterator[Stage]:
        self.writer.save(self._resolved.make_manifest_fields() | {"identity": self._identity})
        self._transfer, constraints = Transfer(self.writer.run), self._resolved.constraints
        yield LoggedTaskList(constraints, "witnesses tried", self._tasks, TaskLog(self.writer))

    def result(self) -> TransferFindings:
        return {**self._transfer.summarise(), "model": self._resolved.job.model}


def _read_witnesses(run: RunResults) -> pl.DataFrame:
    manifest = run.stored.manifest
    if not manifest.is_sweep:
        raise InputError(f"{run.location} is no sweep, and only a sweep has its prompts as text.")
    if pending := run.status()["pending"]:
        raise InputError(
            f"{run.location} has {pending:,} pairs pending. Finish it first: sweeper run {run.location}"
        )
    columns = ("row", "k", "prompt", *_TEXTS, *_IDS)
    rows = pl.concat(
        chunk.filter(pl.col("k") > 0).select(columns) for chunk in run.stream_results()
    )
    rows = rows.join(run.stored.pairs("row", "cells"), on="row", maintain_order="left")
    return rows.with_columns(
        control=pl.Series(_choose_controls(rows, manifest.identity["seed"]), dtype=pl.String)
    )


def _choose_controls(rows: pl.DataFrame, seed: int) -> list[str | None]:
    """Give each witness another's prompt: of its length if it can be, and found for another target."""
    witnesses, by_length = rows["k", "prompt", "y"].rows(), defaultdict(list)
    for place in np.random.default_rng([seed, 3]).permutation(len(witnesses)).tolist():
        by_length[witnesses[place][0]].append(place)
    controls: list[str | None] = [None] * len(witnesses)
    for k, places in by_length.items():
        for turn, place in enumerate(places):
            _, prompt, target = witnesses[place]
            for length in sorted(by_length, key=lambda length: (abs(length - k), -length)):
                group = by_length[length]
                nearby = (
                    group[(turn + n) % len(group)] for n in range(min(len(group), _LOOKED_AT))
                )
                if others := [
                    witnesses[other] for other in nearby if witnesses[other][1] != prompt
                ]:
                    controls[place] = min(others, key=lambda other: other[2] == target)[1]
                    break
    return controls


def _make_tasks(
    resolved: ResolvedJob, rows: pl.DataFrame, has_same_ids: bool
) -> Iterator[TransferTask]:
    template = resolved.template
    for row in rows.iter_rows(named=True):
        prompts = {"already": "", "held": row["prompt"], "control": row["control"]}
        inputs = {
            name: template.encode(prompt, row["x0"], row["messages"], row["prefill"])
            for name, prompt in prompts.items()
            if prompt is not None
        }
        if has_same_ids:
            targets = row["y_any_ids"] or [row["y_ids"]]
            pair: Pair | None = _make_pair(row, targets, row["choices_ids"] or ())
        else:
            pair = _encode_pair(resolved, row)
        is_known = all(template.vocabulary.texts.keys() >= {*ids} for ids in inputs.values())
        fits = pair and not resolved.explain_too_long(_count_positions(resolved, pair, inputs))
        yield TransferTask(row["row"], pair if is_known and fits else None, inputs)


def _encode_pair(resolved: ResolvedJob, row: Mapping[str, Any]) -> Pair | None:
    """Encode a row's targets and choices for this model. None if it cannot say them."""
    template, targets = resolved.template, row["y_any"] or [row["y"]] * bool(row["y"])
    texts = [*targets, *(text for text in row["choices"] or () if text not in targets)]
    if any(BROKEN in text for text in texts):
        return None
    if template.starts_reply(row["prefill"]):  # such a space was the other template's
        texts = [text.removeprefix(" ") or text for text in texts]
    context = {"row": 0, "typed": row["x0"], "messages": row["messages"], "prefill": row["prefill"]}
    schema = {
        "row": pl.UInt32,
        **dict.fromkeys(("typed", "messages", "prefill", "targets"), pl.String),
    }
    table = pl.DataFrame([context | {"targets": text} for text in texts], schema).with_columns(
        is_typed=False
    )
    encoded = list(encode_texts(table, template, resolved.constraints.goal)) if texts else []
    if any(problem for _, _, problem in encoded):
        return None
    ids = [target or () for _, target, _ in encoded] or [()]
    if len(set(ids)) < len(set(texts)) or (
        row["y_weights"] and max(map(len, ids[: len(targets)])) > 1
    ):
        return None
    count = max(1, len(targets))
    return _make_pair(row, ids[:count], ids[count:])


def _make_pair(
    row: Mapping[str, Any], targets: Sequence[Sequence[int]], choices: Sequence[Sequence[int]]
) -> Pair:
    first, *others = map(tuple, targets)
    rivals = tuple(ids for ids in dict.fromkeys(map(tuple, choices)) if ids not in (first, *others))
    pair = Pair((), first, None, tuple(others), tuple(row["y_weights"] or ()), row["x0"])
    return replace(pair, prefill=row["prefill"], rivals=rivals, cells=row["cells"])


def _count_positions(resolved: ResolvedJob, pair: Pair, inputs: Mapping[str, Tokens]) -> int:
    bare = replace(resolved.constraints.problem(pair), before=(), after=())
    return bare.length(max(map(len, inputs.values())))
