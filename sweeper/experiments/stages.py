"""The stages that several kinds of run share: logged tasks, ranking, shared scans and climbing."""

import logging
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import polars as pl

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.errors import Failure
from sweeper.core.task import Task
from sweeper.data.pair_frame import PAIR_FIELDS, iter_pairs
from sweeper.execution.stage import Stage, TaskList
from sweeper.experiments.bank_stage import provide_bank
from sweeper.model.replies import spell_writing
from sweeper.planning.plan import Plan
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.search.climb import SEARCH_VERSION, ClimbTask
from sweeper.search.explanation import ExplainTask, Explanation
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Ladder, Step, decide, shortest_witness, uses_bank
from sweeper.search.shared_scan import SharedScanTask, starts_with_a_scan
from sweeper.store.columns import ATTEMPT_COLUMNS, EXPLANATION_COLUMNS
from sweeper.store.directory import Writer
from sweeper.store.manifest import add_todays_versions
from sweeper.store.outcomes import read_outcomes
from sweeper.store.reader import StoredRun
from sweeper.store.task_log import TaskLog

log = logging.getLogger(__name__)

_CHUNK = 4096  # pairs that become Python objects at a time
_MOST_TARGETS = 256  # a replica holds two numbers for each, and for each token of the vocabulary
_EXPLAIN = "explain"
_IN_IDS = ("prompt", "said", "reasoning")
_FIELDS = [column.name for column in fields(Attempt) if column.name not in _IN_IDS]
"""The fields of an attempt that are stored as they are."""


def rank_targets(plan: Plan) -> TaskList:
    """Make the stage that finds the targets which the job asks for by their rank, if there are any."""
    return TaskList(plan.resolved.constraints, "states ranked", plan.make_rank_tasks())


def search_pairs(
    resolved: ResolvedJob, writer: Writer, unit: str, ladders: Mapping[str, Ladder] | None = None
) -> Iterator[Stage]:
    """Yield the stages that search all unfinished pairs of the run that `writer` has saved.

    `ladders` replace the job's for some pairs, by their ids.
    """
    climb = ClimbStage(resolved, writer, unit, ladders or {})
    if climb.remaining:
        writer.save({"libraries": add_todays_versions(writer.run.manifest.libraries)})
        if uses_bank(resolved.ladder, resolved.budget.limit):
            climb.constraints = yield from provide_bank(resolved.constraints, writer)
    if starts_with_a_scan(resolved.ladder, resolved.constraints, resolved.budget.limit):
        yield SharedScanStage(climb)
    yield climb


class LoggedTaskList(TaskList):
    """Tasks whose results are stored as JSON, by key. Those that the log has are not run again."""

    def __init__(
        self,
        constraints: PromptConstraints,
        unit: str,
        tasks: Sequence[Task],
        task_log: TaskLog,
        max_open: int | None = None,
    ) -> None:
        left = [task for task in tasks if str(task.key) not in task_log.results]
        super().__init__(constraints, unit, left, max_open)
        self.total, self._log = len(tasks), task_log

    def finish(self, key: Hashable, value: Any) -> None:
        super().finish(key, None)
        self._log.add(str(key), value)

    def commit(self) -> None:
        self._log.commit()


@dataclass(slots=True)
class OpenPair:
    """A pair that is being searched."""

    order: int
    pair_id: str
    given: Pair
    fixed: int
    attempts: list[Attempt] = field(default_factory=list)
    logged: int = 0
    """Rows in the log, failures and decisions included."""
    level: int = 0
    """Which of the run's budgets it is working under."""
    step: Step | None = None
    """Its next one, or the one in flight."""
    is_done: bool = False
    explained_k: int = 0
    """The length of its last witness that has an `Explanation`."""


class ClimbStage(Stage):
    """Takes each pair up its ladder, opening them in the seeded order, and logs every attempt."""

    def __init__(
        self, resolved: ResolvedJob, writer: Writer, unit: str, ladders: Mapping[str, Ladder]
    ) -> None:
        self.resolved, self._persist, self._ladders = resolved, writer.persist, ladders
        self._explains = writer.run.manifest.is_sweep
        self._schedule = writer.run.manifest.schedule
        self._limits, self._tags = self._schedule.limits, self._schedule.tags
        snapshot, self._log = writer.open_log()
        self._open: dict[Hashable, OpenPair] = {}
        self._ready: deque[Task] = deque()
        self._rows: list[dict[str, Any]] = []
        status = read_outcomes(snapshot)["status"]
        to_do = status.is_in(["pending", "failed"] if resolved.job.retry_failed else ["pending"])
        max_open = 2 if resolved.ladder.has_long_rungs else None  # a kill loses all open rungs
        super().__init__(resolved.constraints, unit, len(to_do), max_open)
        self.remaining = int(to_do.sum())
        attempts = snapshot.frame(
            [
                "order",
                "prompt_ids",
                "reasoning_ids",
                "needs_budget",
                "awaits_explanation",
                "error",
                *_FIELDS,
            ],
            to_do,
        )
        self._unopened = self._restore_pairs(_read_in_seeded_order(writer.run, to_do), attempts)

    def take(self, count: int) -> list[Task]:
        # Pairs that are under way come first, which bounds the number that are open.
        while len(self._ready) < count and (pair := next(self._unopened, None)):
            if pair.step is None and not pair.is_done:
                self._advance(pair)
            self._queue(pair)
        return [self._ready.popleft() for _ in range(min(count, len(self._ready)))]

    def finish(self, key: Hashable, value: Attempt | Explanation) -> None:
        pair = self._open.pop(key)
        if isinstance(value, Explanation):
            if value.witness.prompt not in (
                attempt.prompt for attempt in pair.attempts if attempt.reached
            ):
                self.log_attempt(pair, value.witness)
            pair.explained_k = len(value.witness.prompt)
            row = {name: getattr(value, name) for name in EXPLANATION_COLUMNS}
            self._advance(pair, {"method": _EXPLAIN, "k": pair.explained_k, **row})
        else:
            self.log_attempt(pair, value)
        self._queue(pair)

    def open_all(self) -> list[OpenPair]:
        """Return the pairs that are left to do, for a stage that comes before the first `take`."""
        pairs = list(self._unopened)
        self._unopened = iter(pairs)
        return pairs

    def log_attempt(self, pair: OpenPair, value: Attempt) -> None:
        pair.attempts.append(value)
        row = {name: getattr(value, name) for name in _FIELDS}
        row |= {"prompt_ids": list(value.prompt)}
        row |= spell_writing(self.resolved.template, pair.given, value)
        if value.reached:
            row["witness_k"], texts = len(value.prompt), self.resolved.vocabulary.texts
            row["prompt"], row["typeable"] = self.resolved.template.spelled(
                pair.given, value.prompt
            )
            row["pieces"] = [texts[token] for token in value.prompt]
        self._advance(pair, row)

    def fail(self, key: Hashable, failure: Failure) -> None:
        pair = self._open.pop(key)
        step = pair.step
        assert step is not None
        row = {"method": step.method, "k": step.k, "reached": False, "model_tokens": 0}
        why = {"error": failure.message, "traceback": failure.traceback}
        self._record(pair, {**row, **why, "search_version": SEARCH_VERSION})
        self.remaining -= 1

    def commit(self) -> None:
        if self._rows:
            frame = pl.DataFrame(self._rows, schema=ATTEMPT_COLUMNS)
            self._rows = []
            self._persist(lambda: self._log.append(frame))
            self._persist(self._log.tidy)

    def _advance(self, pair: OpenPair, attempt: dict[str, Any] | None = None) -> None:
        """Log the attempt just made, if any, and decide the pair's next step or close it."""
        ladder = self._ladders.get(pair.pair_id, self.resolved.ladder)
        decision = decide(ladder, pair.attempts, pair.fixed, self._limits[pair.level])
        # Under each budget in turn, so that it does not matter when a budget was raised.
        witness = shortest_witness(pair.attempts) if self._explains and not decision.step else None
        awaits = witness is not None and len(witness.prompt) not in (0, pair.explained_k)
        # With neither an attempt nor a step, the log says "pending" by another ladder's decision.
        if attempt is not None or decision.step is None:
            progress = {"needs_budget": decision.needs_budget, "awaits_explanation": awaits or None}
            self._record(pair, {**(attempt or {}), **progress})
        if witness and awaits:  # it is no part of the search, or of its budget
            pair.step = Step(_EXPLAIN, len(witness.prompt))
            return
        pair.step = decision.step
        if decision.step is not None:
            return
        if level := self._schedule.find_level(decision.needs_budget, pair.level + 1):
            pair.level = level
            self._advance(pair)
        else:
            pair.is_done = True
            self.remaining -= 1

    def _queue(self, pair: OpenPair) -> None:
        if pair.step is None:
            return
        key, earlier, seed = pair.pair_id, tuple(pair.attempts), self.resolved.job.seed
        self._open[key] = pair
        if pair.step.method == _EXPLAIN and (witness := shortest_witness(earlier)):
            self._ready.append(
                ExplainTask(
                    key,
                    pair.given,
                    witness,
                    earlier[0].margin,
                    isinstance(self.resolved.ladder, FastLadder),
                )
            )
        else:
            self._ready.append(ClimbTask(key, pair.given, pair.step, earlier, seed))

    def _record(self, pair: OpenPair, row: dict[str, Any]) -> None:
        whose = {"order": pair.order, "pair_id": pair.pair_id, "budgets": self._tags[pair.level]}
        self._rows.append({**whose, "attempt": pair.logged, **row})
        pair.logged += 1

    def _restore_pairs(self, pairs: pl.DataFrame, attempts: pl.DataFrame) -> Iterator[OpenPair]:
        for chunk in pairs.iter_slices(_CHUNK):
            known = zip(chunk["order"], chunk["pair_id"], iter_pairs(chunk), strict=True)
            opened = {
                order: OpenPair(order, pair_id, given, self.constraints.fixed_tokens(given))
                for order, pair_id, given in known
            }
            logged = attempts.filter(pl.col("order").is_in(chunk["order"].implode()))
            for row in logged.iter_rows(named=True):
                pair, level = opened[row["order"]], row["level"]
                pair.logged += 1
                next_level = self._schedule.find_level(row["needs_budget"], level)
                pair.level = level if row["awaits_explanation"] else next_level or level
                if row["error"] is None and row["method"] == _EXPLAIN:
                    pair.explained_k = row["k"]
                if row["error"] is None and row["model_tokens"] is not None:
                    stored = {name: row[name] for name in _FIELDS}
                    if row["reasoning_ids"] is not None:
                        stored["reasoning"] = tuple(row["reasoning_ids"])
                    pair.attempts.append(Attempt(prompt=tuple(row["prompt_ids"]), **stored))
            yield from opened.values()


class SharedScanStage(TaskList):
    """Scans each state once for all its targets, and logs the attempts through the climb."""

    def __init__(self, climb: ClimbStage) -> None:
        self._climb, by_state = climb, defaultdict(list)
        for pair in climb.open_all():
            given = pair.given
            if len(given.target) == 1 and not given.others and len(pair.attempts) < 2:
                by_state[given.state, given.frame].append(pair)
        groups = [
            pairs[start : start + _MOST_TARGETS]
            for pairs in by_state.values()
            for start in range(0, len(pairs) - 1, _MOST_TARGETS)
        ]
        self._pairs = {pair.pair_id: pair for group in groups for pair in group}
        tasks: list[Task] = [
            SharedScanTask(
                group[0].pair_id,
                {pair.pair_id: pair.given for pair in group},
                {pair.pair_id: tuple(pair.attempts) for pair in group},
                climb.resolved.ladder,
                climb.resolved.job.seed,
            )
            for group in groups
        ]
        super().__init__(climb.constraints, "states scanned", tasks, climb.max_open)

    def finish(self, key: Hashable, value: dict[str, list[Attempt]]) -> None:
        super().finish(key, None)
        for pair_id, attempts in value.items():
            for attempt in attempts:
                self._climb.log_attempt(self._pairs[pair_id], attempt)

    def fail(self, key: Hashable, failure: Failure) -> None:
        log.warning("A state's shared scan failed, so its pairs scan alone: %s", failure.message)
        super().finish(key, None)

    def commit(self) -> None:
        self._climb.commit()


def _read_in_seeded_order(run: StoredRun, wanted: pl.Series) -> pl.DataFrame:
    """Read the distinct pairs that are wanted, a column at a time to spare memory."""
    rows = run.pairs("order", "place").with_row_index()
    first = pl.col("order").is_first_distinct() & wanted.gather(rows["order"])
    places = rows.filter(first).sort("place")["index"]
    return pl.DataFrame(
        [run.pairs(name)[name][places] for name in ("order", "pair_id", *PAIR_FIELDS)]
    )
