"""Works through a workload on one engine in this process, in place of a pool of replicas."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from tqdm.auto import tqdm

from sweeper.core.batching import Runner
from sweeper.core.engine import Engine
from sweeper.planning.setting import Setting
from sweeper.store.lease import Lease
from sweeper.work.replica import slots_of
from sweeper.work.workload import Workload

Lender = Callable[[Setting, int], AbstractContextManager[Engine]]


class InProcess:
    def __init__(self, lend: Lender, shows_progress: bool) -> None:
        self.stop = threading.Event()
        self._lend, self._shows_progress = lend, shows_progress

    def prepare(self, setting: Setting, fixed: int) -> None:
        self._setting, self._fixed = setting, fixed

    def run(
        self,
        workload: Workload,
        unit: str,
        lease: Lease | None = None,
        most_slots: int | None = None,
    ) -> None:
        if not workload.remaining:
            return
        runtime, total = self._setting.job.runtime, workload.total
        with ExitStack() as stack:
            engine = stack.enter_context(self._lend(self._setting, self._fixed))
            stack.callback(workload.commit)
            done, hidden = total - workload.remaining, not self._shows_progress
            # Easy pairs finish first, so the rate of the last moments says little.
            bar = stack.enter_context(
                tqdm(desc=unit, total=total, initial=done, smoothing=0, disable=hidden)
            )
            runner = Runner(engine, runtime.batch_tokens, runtime.least_batch_tokens)
            slots = most_slots or slots_of(engine, runtime.batch_tokens)
            commit_at = time.monotonic() + runtime.commit_seconds
            while workload.remaining:
                for task in workload.take(slots - len(runner)):
                    runner.add(task.key, task.work(engine, workload.rules))
                runner.run_batch()
                for outcome in runner.take_outcomes():
                    if outcome.failure is None:
                        workload.finish(outcome.key, outcome.value)
                    else:
                        workload.fail(outcome.key, outcome.failure)
                if time.monotonic() >= commit_at:
                    workload.commit()
                    commit_at = time.monotonic() + runtime.commit_seconds
                bar.update(total - workload.remaining - bar.n)
