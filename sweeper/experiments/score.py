"""Judging prompts that the user gives, with no search. It stores nothing."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import polars as pl

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.core.task import Work
from sweeper.data.header import normalise_heading
from sweeper.data.pair_frame import iter_pairs
from sweeper.data.tables import parse_list
from sweeper.execution.stage import Stage, TaskList
from sweeper.experiments.base import Experiment
from sweeper.model.template import Template
from sweeper.planning.plan import Plan
from sweeper.planning.planner import Side
from sweeper.planning.validate_rows import normalise_texts
from sweeper.search.surprisal import replay_surprisal
from sweeper.search.trial import try_input
from sweeper.store.columns import IDS, OWN, name_own_columns

PROMPT_COLUMNS = ("prompt", "prompt_ids")


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What the model does with one prompt. The fields mean what the export's columns do."""

    reached: bool
    """Whether `generate` meets the goal. The job's limits on prompts play no part."""
    probability: float | None
    margin: float | None
    said: str
    prompt: str
    k: int
    prompt_surprisal: float | None
    loss: float | None
    reasoning: str | None
    prompt_ids: list[int]
    input_ids: list[int]
    said_ids: list[int]
    model_tokens: int


_TYPES = dict.fromkeys(("probability", "margin", "prompt_surprisal", "loss"), pl.Float64)
_SCHEMA = {"reasoning": pl.String, **dict.fromkeys(("prompt_ids", "input_ids", "said_ids"), IDS)}


@dataclass(frozen=True, slots=True)
class TrialTask:
    """Its work returns a `Replay`, the prompt's bits, and their cost."""

    key: int
    pair: Pair
    prompt: Tokens
    input_ids: Tokens

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        replay = yield from try_input(constraints, self.pair, self.input_ids)
        problem = constraints.problem(self.pair)
        if self.prompt and problem.context:
            return replay, *(yield from replay_surprisal(problem, self.prompt))
        return replay, None if self.prompt else 0.0, 0


class ScoreExperiment(Experiment[list[Trial]]):
    """Puts a prompt to each of a plan's pairs."""

    kind = "score"

    def __init__(self, plan: Plan, prompts: Sequence[Side]) -> None:
        self._plan, self._prompts, self._template = plan, prompts, plan.resolved.template

    def validate(self) -> None:
        resolved, pairs = self._plan.resolved, (pair for pair, _ in _iter_rows(self._plan))
        given = zip(pairs, self._prompts, strict=True)
        self._tasks = [
            TrialTask(number, pair, *_encode_prompt(self._template, pair, prompt))
            for number, (pair, prompt) in enumerate(given)
        ]
        longest = self._plan.longest_pair + max(len(task.prompt) for task in self._tasks)
        if longest > (positions := resolved.facts.shape.max_positions or longest):
            raise InputError(
                f"With its prompt, an input takes {longest} positions, and the model has {positions}."
            )
        self.replica_spec = resolved.make_replica_spec(longest)

    def stages(self) -> Iterator[Stage]:
        self._stage = TaskList(self._plan.resolved.constraints, "prompts scored", self._tasks)
        self._stage.max_tries = 1
        yield self._stage

    def result(self) -> list[Trial]:
        trials, decode = [], self._template.vocabulary.decode
        for task, given in zip(self._tasks, self._prompts, strict=True):
            replay, bits, cost = self._stage.results[task.key]
            if not isinstance(given, str):
                given = self._template.spelled(task.pair, task.prompt)[0]
            trials.append(
                Trial(
                    reached=replay.holds,
                    probability=replay.probability,
                    margin=replay.margin if math.isfinite(replay.margin) else None,
                    said=self._template.decode_reply(task.pair, replay.said),
                    prompt=given,
                    k=len(task.prompt),
                    prompt_surprisal=bits,
                    loss=replay.loss if math.isfinite(replay.loss) else None,
                    reasoning=None if replay.reasoning is None else decode(replay.reasoning),
                    prompt_ids=list(task.prompt),
                    input_ids=list(task.input_ids),
                    said_ids=list(replay.said),
                    model_tokens=replay.model_tokens + cost,
                )
            )
        return trials


def _encode_prompt(template: Template, pair: Pair, prompt: Side) -> tuple[Tokens, Tokens]:
    """Return a prompt's ids and the whole input's. Text is typed into its slot, and ids are put there."""
    frame, vocabulary = pair.frame or template.layout.frame(pair.state), template.vocabulary
    if not len(prompt):
        return (), frame.unprompted
    ids = vocabulary.checked(prompt, "The prompt", vocabulary.encode_continuations)
    if not isinstance(prompt, str) or not template.spelled(pair, ())[1]:  # no text gives the state
        return ids, frame.around(ids)
    state = template.decode_state(pair.state) if pair.text is None else pair.text
    whole = template.encode(prompt, state, pair.messages, pair.prefill)
    inner = whole[len(frame.before) : len(whole) - len(frame.after)]
    return inner if frame.around(inner) == whole else ids, whole


def _iter_rows(plan: Plan) -> Iterator[tuple[Pair, dict[str, Any]]]:
    """Yield each pair, and its cells under headings in lower case."""
    encode = plan.resolved.template.encode_states
    for pair, cells in zip(iter_pairs(plan.rows), plan.rows["cells"], strict=True):
        row = {normalise_heading(name): cell for name, cell in json.loads(cells or "{}").items()}
        # Two texts can give a state's ids, and a prompt was spelt to go with the one in its row.
        text = row.get("x0")
        is_typed = pair.text is None and isinstance(text, str) and encode([text]) == [pair.state]
        yield replace(pair, text=text) if is_typed else pair, row


def read_prompts(plan: Plan) -> list[Side]:
    """Take each row's prompt from its cells: the ids, unless they are not those of its text."""
    template, prompts = plan.resolved.template, list[Side]()
    rows = list(_iter_rows(plan))
    if not any(name in row for _, row in rows for name in PROMPT_COLUMNS):
        raise InputError("The table needs a column prompt, or prompt_ids.")
    for number, (pair, row) in enumerate(rows, 1):
        text, ids = row.get("prompt"), parse_list(row.get("prompt_ids")) or None
        is_ids = isinstance(ids, list) and all(type(token) is int for token in ids)
        if not isinstance(text, str | None) or not (is_ids or ids is None):
            raise InputError(
                f"In row {number}, prompt should be text, and prompt_ids a list of ids."
            )
        if ids and text:
            checked = template.vocabulary.checked(
                ids, f"The prompt of row {number}", template.encode_states
            )
            spelt = template.spelled(pair, checked)[0]
            written, *meant = normalise_texts(pl.Series([text, spelt, f"'{spelt}"]))
            if written not in meant:  # a CSV export guards a formula with an apostrophe
                raise InputError(
                    f"In row {number}, prompt is not the text of prompt_ids. Drop the column that "
                    "you did not edit."
                )
        prompts.append(ids or text or "")
    return prompts


def tabulate_trials(plan: Plan, trials: Sequence[Trial]) -> pl.DataFrame:
    """Put each trial beside its pair, and the user's other columns last."""
    names = [column.name for column in fields(Trial)]
    overrides: dict[str, Any] = _TYPES | _SCHEMA
    outcomes = pl.DataFrame(list(map(asdict, trials)), names, schema_overrides=overrides)
    pairs = plan.pairs({})
    pairs = pairs.drop(
        c for c in pairs.columns if normalise_heading(c.removeprefix(OWN)) in PROMPT_COLUMNS
    )
    own = name_own_columns(pairs.columns, ["row", "x0", "y", *names])
    return pairs.select("row", "x0", "y", *outcomes, *(pl.col(c).alias(n) for c, n in own.items()))
