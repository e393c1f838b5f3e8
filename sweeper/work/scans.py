"""A sweep's first stage, for a ladder that starts with a scan: one task for each state."""

import logging
from collections import defaultdict
from collections.abc import Hashable

from sweeper.core.errors import Failure
from sweeper.core.task import Task
from sweeper.search.interface import Attempt
from sweeper.search.shared_scan import SharedScan
from sweeper.work.sweep import Sweep
from sweeper.work.workload import TaskList

log = logging.getLogger(__name__)

_MOST_TARGETS = 256  # a replica holds two numbers for each, and for each token of the vocabulary


class Scans(TaskList):
    """It logs through the sweep, whose pairs then go on from there."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, states = sweep, defaultdict(list)
        for pair in sweep.open_all():
            given = pair.given
            if len(given.target) == 1 and not given.others and len(pair.attempts) < 2:
                states[given.state, given.frame].append(pair)
        groups = [
            own[start : start + _MOST_TARGETS]
            for own in states.values()
            for start in range(0, len(own) - 1, _MOST_TARGETS)
        ]
        self._pairs = {pair.pair_id: pair for group in groups for pair in group}
        tasks: list[Task] = [
            SharedScan(
                group[0].pair_id,
                {pair.pair_id: pair.given for pair in group},
                {pair.pair_id: tuple(pair.attempts) for pair in group},
                sweep.setting.ladder,
                sweep.setting.job.seed,
            )
            for group in groups
        ]
        super().__init__(sweep.rules, tasks)

    def finish(self, key: Hashable, value: dict[str, list[Attempt]]) -> None:
        super().finish(key, None)
        for pair_id, attempts in value.items():
            for attempt in attempts:
                self._sweep.log(self._pairs[pair_id], attempt)

    def fail(self, key: Hashable, failure: Failure) -> None:
        log.warning("A state's shared scan failed, so its pairs scan alone: %s", failure.message)
        super().finish(key, None)

    def commit(self) -> None:
        self._sweep.commit()
