"""A sweep as a workload: opens pairs in the seeded order, and logs every attempt."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import polars as pl

from sweeper.core.errors import Failure
from sweeper.core.rules import Pair
from sweeper.core.task import Task
from sweeper.pairs.frame import MEANING, pairs_in
from sweeper.planning.setting import Setting
from sweeper.search.climb import SEARCH_VERSION, ClimbTask
from sweeper.search.interface import Attempt
from sweeper.search.ladders import decide
from sweeper.store.budgets import Budgets, level_affording, tags
from sweeper.store.columns import ATTEMPT_COLUMNS
from sweeper.store.outcomes import outcomes
from sweeper.store.writer import Writer

_CHUNK = 4096  # pairs that become Python objects at a time
_FIELDS = [
    one.name for one in fields(Attempt) if one.name not in ("prompt", "said")
]  # stored as they are


@dataclass(slots=True)
class _Open:
    order: int
    pair_id: str
    given: Pair
    fixed: int
    attempts: list[Attempt] = field(default_factory=list)
    logged: int = 0
    """Rows in the log, failures and decisions included."""
    level: int = 0
    """Which of the run's budgets it is working under."""
    task: ClimbTask | None = None


class Sweep:
    def __init__(self, setting: Setting, writer: Writer) -> None:
        self.rules = setting.rules
        self._setting, self._persist = setting, writer.persist
        self._budgets: Budgets = writer.run.manifest["budgets"]
        self._tags = tags(self._budgets)
        snapshot, self._log = writer.open_log()
        self._open: dict[Hashable, _Open] = {}
        self._ready: deque[Task] = deque()
        self._rows: list[dict[str, Any]] = []
        rows = writer.run.pairs("order", "pair_id", "place", *MEANING)
        distinct = rows.unique("order").sort("place").drop("place")
        status = outcomes(snapshot)["status"]
        to_do = status.is_in(["pending", "failed"] if setting.job.retry_failed else ["pending"])
        self.total, self.remaining = distinct.height, int(to_do.sum())
        attempts = snapshot.frame(["order", "prompt_ids", "needs_budget", "error", *_FIELDS], to_do)
        self._unopened = self._resumed(distinct.filter(to_do.gather(distinct["order"])), attempts)

    def take(self, count: int) -> list[Task]:
        # Pairs that are under way come first, which bounds the number that are open.
        while len(self._ready) < count and (pair := next(self._unopened, None)):
            self._open[pair.pair_id] = pair
            self._advance(pair)
        return [self._ready.popleft() for _ in range(min(count, len(self._ready)))]

    def finish(self, key: Hashable, value: Attempt) -> None:
        pair = self._open[key]
        pair.attempts.append(value)
        row = {name: getattr(value, name) for name in _FIELDS} | {"prompt_ids": list(value.prompt)}
        if value.said is not None:
            row["said_ids"], row["said"] = (
                list(value.said),
                self._setting.vocabulary.decode(value.said),
            )
        if value.reached:
            row["witness_k"], texts = len(value.prompt), self._setting.vocabulary.texts
            row["prompt"], row["typeable"] = self._setting.template.spelled(
                pair.given, value.prompt
            )
            row["pieces"] = [texts[token] for token in value.prompt]
        self._advance(pair, row)

    def fail(self, key: Hashable, failure: Failure) -> None:
        pair = self._open.pop(key)
        assert pair.task is not None
        step = pair.task.step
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

    def _advance(self, pair: _Open, attempt: dict[str, Any] | None = None) -> None:
        """Log the attempt just made, if any, and queue the pair's next task or close it."""
        setting = self._setting
        decision = decide(setting.ladder, pair.attempts, pair.fixed, self._budgets[pair.level])
        # With neither an attempt nor a step, the log says "pending" by another ladder's decision.
        if attempt is not None or decision.step is None:
            self._record(pair, {**(attempt or {}), "needs_budget": decision.needs_budget})
        if decision.step is not None:
            earlier, seed = tuple(pair.attempts), setting.job.seed
            pair.task = ClimbTask(pair.pair_id, pair.given, decision.step, earlier, seed)
            self._ready.append(pair.task)
        elif level := level_affording(self._budgets, decision.needs_budget, pair.level + 1):
            pair.level = level
            self._advance(pair)
        else:
            del self._open[pair.pair_id]
            self.remaining -= 1

    def _record(self, pair: _Open, row: dict[str, Any]) -> None:
        whose = {"order": pair.order, "pair_id": pair.pair_id, "budgets": self._tags[pair.level]}
        self._rows.append({**whose, "attempt": pair.logged, **row})
        pair.logged += 1

    def _resumed(self, pairs: pl.DataFrame, attempts: pl.DataFrame) -> Iterator[_Open]:
        for chunk in pairs.iter_slices(_CHUNK):
            known = zip(chunk["order"], chunk["pair_id"], pairs_in(chunk), strict=True)
            opened = {own[0]: _Open(*own, self.rules.fixed_tokens(own[2])) for own in known}
            own = attempts.filter(pl.col("order").is_in(chunk["order"].implode()))
            for row in own.iter_rows(named=True):
                pair, level = opened[row["order"]], row["level"]
                pair.logged += 1
                pair.level = level_affording(self._budgets, row["needs_budget"], level) or level
                if row["error"] is None and row["model_tokens"] is not None:
                    stored = {name: row[name] for name in _FIELDS}
                    pair.attempts.append(Attempt(prompt=tuple(row["prompt_ids"]), **stored))
            yield from opened.values()
