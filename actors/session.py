"""Ray and a pool of replicas, started when the first workload needs them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

from actors import allocation, cluster
from actors.driver import Driver
from actors.pool import Blueprint, Pool
from actors.progress import Watch
from actors.sizing import Size, cluster_size, local_size
from sweeper.core.errors import InputError, RunError, Stopped
from sweeper.model.loading import EngineLoader
from sweeper.model.source import fetch_weights
from sweeper.planning.setting import Setting
from sweeper.store.lease import Lease
from sweeper.work.replica import Loader
from sweeper.work.workload import Workload

STOPPED = "Stopped. What was finished is stored; the same command resumes."
_HARDWARE = ("device", "gpus", "replicas", "address", "runtime")


class Session:
    """Serves any number of runs in turn. They share its Ray, and those of one model its pool."""

    _setting: Setting
    _size: Size

    def __init__(self, loader: Loader | None = None) -> None:
        """`loader` stands in for the jobs' engine."""
        self.stop = threading.Event()
        self._stand_in = loader
        self._loader: EngineLoader | None = None
        self._address: str | None = None
        self._pool: Pool | None = None
        self._private: cluster.Inheritance | None = None
        self._stack = ExitStack()
        self._signal: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def prepare(self, setting: Setting, fixed: int) -> None:
        """Find all that is wrong with the hardware, the weights or the cluster's address.

        `fixed` is the length of the longest pair's input, without the prompt.
        """
        if not self._serves(setting, fixed):
            self._release_replicas()
            if hasattr(self, "_setting") and setting.job.address != self._setting.job.address:
                self._close()
            self._address = None if self._private else cluster.cluster_address(setting.job)
            if self._address is None:
                self._size = local_size(setting)
            else:
                self._stack.enter_context(_keeping_sigterm())
                self._stack.enter_context(cluster.joined(self._address))
                self._size = cluster_size(setting)
            allocation.warn_of_unused_nodes(1 if self._address is None else cluster.node_count())
            if not (self._address or "").startswith("ray://"):  # a client has a cache of its own
                fetch_weights(setting.facts.source)
            self._loader = self._loader_for(setting, fixed)
        self._setting = setting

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
        self._pool = self._pool or self._start_pool()
        driver = Driver(workload, self._pool, most_slots)
        with self._stopping_on_signals(), Watch(driver, unit, lease, job.out or "none") as watch:
            try:
                driver.run(self.stop, job.runtime.commit_seconds, watch)
            except (InputError, RunError):
                self._loader = (
                    None  # the next run gets a new pool, with no failures held against it
                )
                raise
        if workload.remaining:
            raise KeyboardInterrupt if self._signal == signal.SIGINT else Stopped(STOPPED)

    def _release_replicas(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._loader = self._pool = None

    def _serves(self, setting: Setting, fixed: int) -> bool:
        return (
            self._loader is not None
            and all(
                getattr(setting.job, key) == getattr(self._setting.job, key) for key in _HARDWARE
            )
            and self._loader.covers(self._loader_for(setting, fixed))
        )

    def _loader_for(self, setting: Setting, fixed: int) -> EngineLoader:
        loader = setting.loader(fixed, self._size.group)
        return loader if self._size.gpus else replace(loader, device="cpu")

    def _start_pool(self) -> Pool:
        assert self._loader is not None, "prepare comes first"
        size, inheritance = self._size, cluster.Inheritance()
        if self._address is None:
            inheritance = self._private_ray(size.replicas * size.cpus, size.replicas * size.gpus)
        blueprint = Blueprint(
            replicas=size.replicas,
            cpus=size.cpus,
            gpus=size.gpus,
            loader=self._stand_in or self._loader,
            inheritance=inheritance,
            shares_cores=self._address is None
            and not (size.gpus or self._setting.job.runtime.cpus),
        )
        return Pool(blueprint, self._setting.job.runtime)

    def _private_ray(self, cpus: int, gpus: int) -> cluster.Inheritance:
        """The one that is running, unless it is too small."""
        if self._private is None or not cluster.has(cpus, gpus):
            self._stack.close()
            self._stack.enter_context(_keeping_sigterm())
            self._private = self._stack.enter_context(cluster.private(cpus, gpus))
        return self._private

    def _close(self) -> None:
        with self._stack:
            self._private = None
            self._release_replicas()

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
