"""Runs stages on one engine in this process, with no Ray."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from sweeper.core.engine import Engine
from sweeper.core.runner import Runner
from sweeper.execution.driver import Driver
from sweeper.execution.executor import Executor, ReplicaSpec
from sweeper.execution.progress import ProgressListener
from sweeper.execution.replica import count_slots
from sweeper.execution.stage import Stage

if TYPE_CHECKING:
    from sweeper.model.loading import EngineLoader


class LocalExecutor(Executor):
    """Keeps its engine from one stage to the next, for as long as that one will do."""

    def __init__(
        self,
        borrow_engine: Callable[[], AbstractContextManager[Engine]] | None = None,
        progress: ProgressListener | None = None,
        *,
        starts_quickly: bool = False,
    ) -> None:
        """`borrow_engine` lends each stage an engine, in place of the one that the job names.

        With `starts_quickly`, loading skips whatever only a long run repays.
        """
        super().__init__(progress)
        self._borrow_engine, self._starts_quickly = borrow_engine, starts_quickly
        self._loaded: tuple[EngineLoader, Engine] | None = None

    def close(self) -> None:
        if self._loaded is not None:
            (_, engine), self._loaded = self._loaded, None
            engine.close()

    @contextmanager
    def _start_driver(self, stage: Stage) -> Iterator[Driver]:
        lent = self._borrow_engine() if self._borrow_engine else nullcontext(self._load_engine())
        with lent as engine:
            yield LocalDriver(stage, engine, self.spec)

    def _load_engine(self) -> Engine:
        loader = self.spec.loader
        if self._starts_quickly:
            # vLLM would start afresh for each longer pair.
            engine = "torch" if loader.engine == "auto" else loader.engine
            loader = replace(loader, engine=engine, prepares=False)
        if self._loaded is None or not self._loaded[0].covers(loader):
            self.close()
            self._loaded = loader, loader()[0]
        return self._loaded[1]


class LocalDriver(Driver):
    """Runs one batch at each step."""

    def __init__(self, stage: Stage, engine: Engine, spec: ReplicaSpec) -> None:
        super().__init__(stage)
        self._engine, runtime = engine, spec.runtime
        self._runner = Runner(engine, runtime.batch_tokens, runtime.least_batch_tokens)
        self._slots = stage.max_open or count_slots(engine, runtime.batch_tokens)

    def step(self) -> None:
        runner = self._runner
        for task in self._take_tasks(self._slots - len(runner)):
            runner.add(task.key, task.work(self._engine, self.stage.constraints))
        runner.run_batch()
        self.model_tokens = runner.model_tokens
        self._record(runner.take_outcomes())

    def count_replicas(self) -> tuple[int, int, int]:
        return 1, 0, 0
