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
from sweeper.search.ladders import Step, decide
from sweeper.store.budgets import Budgets, level_affording, tags
from sweeper.store.columns import ATTEMPT_COLUMNS
from sweeper.store.outcomes import outcomes
from sweeper.store.stored import StoredRun
from sweeper.store.writer import Writer

_CHUNK = 4096  # pairs that become Python objects at a time
_FIELDS = [one.name for one in fields(Attempt) if one.name not in ("prompt", "said")]
"""Those that are stored as they are."""


@dataclass(slots=True)
class OpenPair:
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


class Sweep:
    def __init__(self, setting: Setting, writer: Writer) -> None:
        self.rules = setting.rules
        self.setting, self._persist = setting, writer.persist
        self._budgets: Budgets = writer.run.manifest["budgets"]
        self._tags = tags(self._budgets)
        snapshot, self._log = writer.open_log()
        self._open: dict[Hashable, OpenPair] = {}
        self._ready: deque[Task] = deque()
        self._rows: list[dict[str, Any]] = []
        status = outcomes(snapshot)["status"]
        to_do = status.is_in(["pending", "failed"] if setting.job.retry_failed else ["pending"])
        self.total, self.remaining = len(to_do), int(to_do.sum())
        attempts = snapshot.frame(["order", "prompt_ids", "needs_budget", "error", *_FIELDS], to_do)
        self._unopened = self._resumed(_in_seeded_order(writer.run, to_do), attempts)

    @property
    def width(self) -> int:
        return self.remaining

    def take(self, count: int) -> list[Task]:
        # Pairs that are under way come first, which bounds the number that are open.
        while len(self._ready) < count and (pair := next(self._unopened, None)):
            if pair.step is None and not pair.is_done:
                self._advance(pair)
            self._queue(pair)
        return [self._ready.popleft() for _ in range(min(count, len(self._ready)))]

    def finish(self, key: Hashable, value: Attempt) -> None:
        self.log(pair := self._open.pop(key), value)
        self._queue(pair)

    def open_all(self) -> list[OpenPair]:
        """The pairs that are left to do, for a stage that comes before the first `take`."""
        pairs = list(self._unopened)
        self._unopened = iter(pairs)
        return pairs

    def log(self, pair: OpenPair, value: Attempt) -> None:
        pair.attempts.append(value)
        row = {name: getattr(value, name) for name in _FIELDS} | {"prompt_ids": list(value.prompt)}
        if value.said is not None:
            row["said_ids"], row["said"] = (
                list(value.said),
                self.setting.vocabulary.decode(value.said),
            )
        if value.reached:
            row["witness_k"], texts = len(value.prompt), self.setting.vocabulary.texts
            row["prompt"], row["typeable"] = self.setting.template.spelled(pair.given, value.prompt)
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
        setting = self.setting
        decision = decide(setting.ladder, pair.attempts, pair.fixed, self._budgets[pair.level])
        # With neither an attempt nor a step, the log says "pending" by another ladder's decision.
        if attempt is not None or decision.step is None:
            self._record(pair, {**(attempt or {}), "needs_budget": decision.needs_budget})
        pair.step = decision.step
        if decision.step is not None:
            return
        if level := level_affording(self._budgets, decision.needs_budget, pair.level + 1):
            pair.level = level
            self._advance(pair)
        else:
            pair.is_done = True
            self.remaining -= 1

    def _queue(self, pair: OpenPair) -> None:
        if pair.step is not None:
            earlier, seed = tuple(pair.attempts), self.setting.job.seed
            self._open[pair.pair_id] = pair
            self._ready.append(ClimbTask(pair.pair_id, pair.given, pair.step, earlier, seed))

    def _record(self, pair: OpenPair, row: dict[str, Any]) -> None:
        whose = {"order": pair.order, "pair_id": pair.pair_id, "budgets": self._tags[pair.level]}
        self._rows.append({**whose, "attempt": pair.logged, **row})
        pair.logged += 1

    def _resumed(self, pairs: pl.DataFrame, attempts: pl.DataFrame) -> Iterator[OpenPair]:
        for chunk in pairs.iter_slices(_CHUNK):
            known = zip(chunk["order"], chunk["pair_id"], pairs_in(chunk), strict=True)
            opened = {own[0]: OpenPair(*own, self.rules.fixed_tokens(own[2])) for own in known}
            own = attempts.filter(pl.col("order").is_in(chunk["order"].implode()))
            for row in own.iter_rows(named=True):
                pair, level = opened[row["order"]], row["level"]
                pair.logged += 1
                pair.level = level_affording(self._budgets, row["needs_budget"], level) or level
                if row["error"] is None and row["model_tokens"] is not None:
                    stored = {name: row[name] for name in _FIELDS}
                    pair.attempts.append(Attempt(prompt=tuple(row["prompt_ids"]), **stored))
            yield from opened.values()


def _in_seeded_order(run: StoredRun, wanted: pl.Series) -> pl.DataFrame:
    """The distinct pairs that are wanted, read a column at a time to spare memory."""
    rows = run.pairs("order", "place").with_row_index()
    first = pl.col("order").is_first_distinct() & wanted.gather(rows["order"])
    places = rows.filter(first).sort("place")["index"]
    return pl.DataFrame([run.pairs(name)[name][places] for name in ("order", "pair_id", *MEANING)])
