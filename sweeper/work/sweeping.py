"""The stages of a whole sweep, on replicas or in this process."""

import threading
from typing import Protocol

from sweeper.core.problem import Tokens
from sweeper.planning import advice
from sweeper.planning.plan import Plan
from sweeper.planning.request import out_of
from sweeper.planning.setting import Setting
from sweeper.results.run import Run
from sweeper.search.shared_scan import starts_with_a_scan
from sweeper.store.lease import Lease
from sweeper.store.manifest import with_todays_libraries
from sweeper.store.writer import Writer
from sweeper.work.controls import controls_for
from sweeper.work.inner import InnerSweep
from sweeper.work.opening import Opening
from sweeper.work.scans import Scans
from sweeper.work.sweep import Sweep
from sweeper.work.workload import TaskList, Workload


class Workers(Protocol):
    stop: threading.Event

    def prepare(self, setting: Setting, fixed: int) -> None:
        """`fixed` is the length of the longest pair's input, without the prompt."""

    def run(
        self,
        workload: Workload,
        unit: str,
        lease: Lease | None = None,
        most_slots: int | None = None,
    ) -> None: ...


def sweep_opened(opening: Opening, workers: Workers) -> Run:
    setting, retry_seconds = opening.setting, opening.setting.job.runtime.store_retry_seconds
    workers.prepare(setting, opening.plan.longest_pair)
    with opening.destination.writing(retry_seconds, workers.stop) as writer:
        advice.give(opening.plan.advice)
        if opening.plan.ranks_targets:
            writer.lease.figures = {"pairs_to_come": opening.plan.pair_count}
        opening.save(writer, ranked(opening.plan, workers, writer.lease))
        del opening  # a million rows are worth giving back
        _climb(setting, writer, "pairs", workers)
        writer.save({"extends": None})
    del writer
    run = Run(out_of(setting.job))
    if controls := controls_for(run, setting):
        sweep_inside(controls, "controls", workers)
    return run


def sweep_inside(inner: InnerSweep, unit: str, workers: Workers) -> None:
    workers.prepare(inner.setting, inner.longest_pair)
    retry_seconds = inner.setting.job.runtime.store_retry_seconds
    with inner.destination.writing(retry_seconds, workers.stop) as writer:
        inner.save(writer)
        _climb(inner.setting, writer, unit, workers)


def _climb(setting: Setting, writer: Writer, unit: str, workers: Workers) -> None:
    most_slots = 2 if setting.ladder.has_long_rungs else None  # a kill loses all open rungs
    pairs = Sweep(setting, writer)
    if pairs.remaining:
        writer.save(with_todays_libraries(writer.run.manifest))
    if starts_with_a_scan(setting.ladder, setting.rules, setting.budget):
        workers.run(Scans(pairs), "states scanned", writer.lease, most_slots)
    workers.run(pairs, unit, writer.lease, most_slots)


def ranked(plan: Plan, workers: Workers, lease: Lease | None) -> dict[Tokens, list[int]]:
    ranking = TaskList(plan.setting.rules, plan.ranking())
    workers.run(ranking, "states ranked", lease)
    return ranking.results
