"""A sweep as a workload: opens pairs in the seeded order, and logs every attempt."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import polars as pl

from sweeper.core.problem import Tokens
from sweeper.core.task import Task
from sweeper.planning.setting import Setting
from sweeper.search.climb import ClimbTask
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Decision, decide
from sweeper.store.outcomes import outcomes
from sweeper.store.parts import SCHEMA
from sweeper.store.writer import Writer

_CHUNK = 4096  # pairs that become Python objects at a time
_FIELDS = [field.name for field in fields(Attempt) if field.name != "prompt"]  # stored as they are


@dataclass(slots=True)
class _Open:
    order: int
    state: Tokens
    target: Tokens
    attempts: list[Attempt]
    logged: int
    """Rows in the log, failures included."""
    task: ClimbTask | None = None


class Sweep:
    def __init__(self, setting: Setting, pairs: bytes, writer: Writer) -> None:
        """`pairs` is the stored Parquet file."""
        self._setting, self._persist = setting, writer.persist
        snapshot, self._log = writer.open_log()
        self._open: dict[Hashable, _Open] = {}
        self._ready: deque[Task] = deque()
        self._rows: list[dict[str, Any]] = []
        rows = pl.read_parquet(pairs, columns=["order", "pair_id", "x0_ids", "y_ids"])
        distinct = rows.unique("order").sort("order")
        status = outcomes(snapshot, distinct.height, setting.budget)["status"]
        to_do = status.is_in(["pending", "failed"] if setting.job.retry_failed else ["pending"])
        self.total, self.remaining = distinct.height, int(to_do.sum())
        self._unopened = _resumed(distinct.filter(to_do), snapshot.frame(keep=to_do))

    def take(self, count: int) -> list[Task]:
        # Pairs that are under way come first, which bounds the number that are open.
        while len(self._ready) < count and (found := next(self._unopened, None)):
            key, pair = found
            self._open[key] = pair
            self._advance(key, pair)
        return [self._ready.popleft() for _ in range(min(count, len(self._ready)))]

    def finish(self, key: Hashable, value: Attempt) -> None:
        pair = self._open[key]
        pair.attempts.append(value)
        row = {name: getattr(value, name) for name in _FIELDS}
        row |= {
            "prompt_ids": list(value.prompt),
            "needs_budget": self._advance(str(key), pair).needs_budget,
        }
        if value.reached:
            vocabulary, layout = self._setting.vocabulary, self._setting.rules.layout
            row["witness_k"], row["prompt"] = len(value.prompt), vocabulary.decode(value.prompt)
            row["pieces"] = [vocabulary.texts[token] for token in value.prompt]
            row["typeable"] = vocabulary.round_trips(layout.render(pair.state, value.prompt))
        self._record(pair, row)

    def fail(self, key: Hashable, error: str) -> None:
        pair = self._open.pop(key)
        assert pair.task is not None
        step = pair.task.step
        row = {"method": step.method, "k": step.k, "reached": False, "model_tokens": 0}
        self._record(pair, {**row, "error": error})
        self.remaining -= 1

    def commit(self) -> None:
        if self._rows:
            frame = pl.DataFrame(self._rows, schema=SCHEMA)
            self._rows = []
            self._persist(lambda: self._log.append(frame))
            self._persist(self._log.tidy)

    def _advance(self, key: str, pair: _Open) -> Decision:
        setting = self._setting
        fixed = len(setting.rules.layout) + len(pair.state) + len(pair.target) - 1
        decision = decide(setting.ladder, pair.attempts, fixed, setting.budget)
        if decision.step is None:
            del self._open[key]
            self.remaining -= 1
        else:
            earlier, seed = tuple(pair.attempts), setting.job.seed
            pair.task = ClimbTask(key, pair.state, pair.target, decision.step, earlier, seed)
            self._ready.append(pair.task)
        return decision

    def _record(self, pair: _Open, row: dict[str, Any]) -> None:
        self._rows.append({"order": pair.order, "attempt": pair.logged, **row})
        pair.logged += 1


def _resumed(pairs: pl.DataFrame, attempts: pl.DataFrame) -> Iterator[tuple[str, _Open]]:
    for chunk in pairs.iter_slices(_CHUNK):
        columns = chunk.select("order", "pair_id", "x0_ids", "y_ids").iter_rows()
        opened = {
            order: (key, _Open(order, tuple(state), tuple(target), [], 0))
            for order, key, state, target in columns
        }
        within = pl.col("order").is_between(chunk["order"][0], chunk["order"][-1])
        for row in attempts.filter(within).iter_rows(named=True):
            _, pair = opened[row["order"]]
            pair.logged += 1
            if row["error"] is None:
                stored = {name: row[name] for name in _FIELDS}
                pair.attempts.append(Attempt(prompt=tuple(row["prompt_ids"]), **stored))
        yield from opened.values()
