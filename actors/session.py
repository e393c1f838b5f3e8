"""Ray and a pool of replicas, started when the first workload needs them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from actors import cluster
from actors.driver import Driver
from actors.pool import Blueprint, Pool
from actors.progress import Watch
from actors.replica import Loader
from actors.sizing import Size, cluster_size, local_size
from sweeper.core.errors import RunError
from sweeper.model.source import fetch_weights
from sweeper.planning.setting import Setting
from sweeper.store.lease import Lease
from sweeper.work.workload import Workload

STOPPED = "Stopped. What was finished is stored; the same command resumes."


class Session:
    def __init__(self, setting: Setting, pair_tokens: int, loader: Loader | None = None) -> None:
        """`pair_tokens` is the longest pair. `loader` stands in for the job's engine."""
        self.stop = threading.Event()
        self._setting, self._pair_tokens, self._loader = setting, pair_tokens, loader
        self._address = cluster.cluster_address(setting.job)
        self._stack = ExitStack()
        self._signal: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def check(self) -> None:
        """Find all that is wrong with the hardware, the weights or the cluster's address."""
        _ = self._size

    def run(
        self,
        workload: Workload,
        unit: str,
        lease: Lease | None = None,
        most_slots: int | None = None,
    ) -> None:
        if not workload.remaining:
            return
        job = self._setting.job
        driver = Driver(workload, self._pool, most_slots)
        with self._stopping_on_signals(), Watch(driver, unit, lease, job.out or "none") as watch:
            driver.run(self.stop, job.runtime.commit_seconds, watch)
        if workload.remaining:
            raise KeyboardInterrupt if self._signal == signal.SIGINT else RunError(STOPPED)

    @cached_property
    def _size(self) -> Size:
        if self._address is not None:
            self._stack.enter_context(_keeping_sigterm())
            self._stack.enter_context(cluster.joined(self._address))
            return cluster_size(self._setting)
        size = local_size(self._setting)
        fetch_weights(self._setting.facts.source)
        return size

    @cached_property
    def _pool(self) -> Pool:
        setting, size, inheritance = self._setting, self._size, cluster.Inheritance()
        if self._address is None:
            self._stack.enter_context(_keeping_sigterm())
            resources = (size.replicas * size.cpus, size.replicas * size.gpus)
            inheritance = self._stack.enter_context(cluster.private(*resources))
        loader = setting.loader(self._pair_tokens, size.group)
        blueprint = Blueprint(
            replicas=size.replicas,
            cpus=size.cpus,
            gpus=size.gpus,
            loader=self._loader or (loader if size.gpus else replace(loader, device="cpu")),
            rules=setting.rules,
            inheritance=inheritance,
        )
        pool = Pool(blueprint, setting.job.runtime)
        self._stack.callback(pool.close)
        return pool

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def request_stop(number: int, _: Any) -> None:
            if self.stop.is_set() and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number
            self.stop.set()

        with _handling(signal.SIGINT, request_stop), _handling(signal.SIGTERM, request_stop):
            yield


@contextmanager
def _handling(number: int, handler: Callable[[int, Any], None] | Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or handler is None:
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _keeping_sigterm() -> Any:
    """`ray.init` installs a handler of its own, which must not outlive the connection."""
    return _handling(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
