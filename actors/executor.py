"""Runs stages on a pool of Ray replicas, which starts when the first stage has work."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ray.util.metrics import Gauge

from actors import cluster, resources
from actors.driver import RayDriver
from actors.pool import Pool, PoolSpec
from sweeper.core.errors import InputError, RunError, Stopped
from sweeper.execution.executor import Executor, ReplicaSpec
from sweeper.execution.progress import Progress, ProgressListener
from sweeper.execution.replica import Loader
from sweeper.execution.stage import Stage
from sweeper.model.loading import EngineLoader
from sweeper.model.pretrained import fetch_weights
from sweeper.report.terminal import ProgressDisplay

_HARDWARE = ("device", "gpus", "replicas", "address", "runtime")
_GAUGES = {
    "done": "Pairs that are finished",
    "total": "Distinct pairs in the run",
    "failed": "Pairs that failed under this driver",
    "tokens_per_second": "Model tokens a second",
    "seconds_left": "Estimated seconds to the end",
    "replicas": "Replicas with their model loaded",
    "replicas_waiting": "Replicas that wait for a node",
    "replicas_lost": "Replicas lost under this driver",
}


class RayExecutor(Executor):
    """Its experiments share one Ray, and those of one model and hardware share one pool."""

    _size: resources.PoolSize

    def __init__(self, stand_in: Loader | None = None) -> None:
        """`stand_in` loads an engine in place of the one that the job names."""
        super().__init__(ProgressDisplay())
        self._stand_in = stand_in
        self._loader: EngineLoader | None = None
        self._address: str | None = None
        self._pool: Pool | None = None
        self._private_env: cluster.WorkerEnv | None = None
        self._connection = ExitStack()
        self._gauges: dict[str, Any] = {}
        self._signal: int | None = None

    def check_location(self, location: str) -> None:
        cluster.check_outlives_job(location)

    def prepare(self, spec: ReplicaSpec) -> None:
        """Also finds all that is wrong with the hardware, the weights or the cluster's address."""
        if not self._can_serve(spec):
            self._release_replicas()
            if hasattr(self, "spec") and spec.address != self.spec.address:
                self.close()
            self._address = None if self._private_env else cluster.find_address(spec.address)
            if self._address is None:
                self._size = resources.size_local_pool(spec)
            else:
                self._connection.enter_context(_keep_sigterm_handler())
                self._connection.enter_context(cluster.join(self._address))
                self._size = resources.size_cluster_pool(spec)
            resources.warn_of_unused_nodes(1 if self._address is None else cluster.count_nodes())
            if not (self._address or "").startswith("ray://"):  # a client has a cache of its own
                fetch_weights(spec.loader.facts.source)
            self._loader = self._fit_loader(spec)
        super().prepare(spec)

    def run(self, stage: Stage, *listeners: ProgressListener) -> None:
        super().run(stage, *listeners, self._export_metrics)

    def close(self) -> None:
        with self._connection:
            self._private_env = None
            self._release_replicas()

    @contextmanager
    def _start_driver(self, stage: Stage) -> Iterator[RayDriver]:
        pool = self._pool = self._pool or self._start_pool()
        pool.reset()
        tags = {"run": self.spec.run_name}
        self._gauges = {
            name: Gauge(f"sweeper_{name}", description, tuple(tags)).set_default_tags(tags)
            for name, description in _GAUGES.items()
        }
        stop = self._request_stop
        with _handle_signal(signal.SIGINT, stop), _handle_signal(signal.SIGTERM, stop):
            try:
                yield RayDriver(stage, pool, self.stop)
            except Stopped:
                if self._signal == signal.SIGINT:
                    raise KeyboardInterrupt from None
                raise
            except (InputError, RunError):
                self._loader = None  # the next run gets a new pool, with no failures against it
                raise

    def _request_stop(self, number: int, _: Any) -> None:
        if self.stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        self.stop.set()

    def _export_metrics(self, progress: Progress) -> None:
        for name, value in progress.figures.items():
            if value is not None:
                self._gauges[name].set(value)

    def _release_replicas(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._loader = self._pool = None

    def _can_serve(self, spec: ReplicaSpec) -> bool:
        return (
            self._loader is not None
            and all(getattr(spec, key) == getattr(self.spec, key) for key in _HARDWARE)
            and self._loader.covers(self._fit_loader(spec))
        )

    def _fit_loader(self, spec: ReplicaSpec) -> EngineLoader:
        device = spec.loader.device if self._size.gpus else "cpu"
        return replace(spec.loader, group=self._size.group, device=device)

    def _start_pool(self) -> Pool:
        assert self._loader is not None, "prepare comes first"
        size, runtime, is_private = self._size, self.spec.runtime, self._address is None
        pool_spec = PoolSpec(
            replicas=size.replicas,
            cpus=size.cpus,
            gpus=size.gpus,
            loader=self._stand_in or self._loader,
            worker_env=self._start_private_ray() if is_private else cluster.WorkerEnv(),
            shares_cores=is_private and not (size.gpus or runtime.cpus),
        )
        return Pool(pool_spec, runtime)

    def _start_private_ray(self) -> cluster.WorkerEnv:
        """Keeps the one that is running, unless it is too small."""
        cpus, gpus = self._size.replicas * self._size.cpus, self._size.replicas * self._size.gpus
        if self._private_env is None or not cluster.has_resources(cpus, gpus):
            self._connection.close()
            self._connection.enter_context(_keep_sigterm_handler())
            self._private_env = self._connection.enter_context(cluster.private(cpus, gpus))
        return self._private_env


@contextmanager
def _handle_signal(number: int, handler: Callable[[int, Any], None] | Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or handler is None:
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _keep_sigterm_handler() -> AbstractContextManager[None]:
    # `ray.init` installs a handler of its own, which must not outlive the connection.
    return _handle_signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
