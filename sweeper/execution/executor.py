"""The one loop that runs a stage, whether in this process or on a cluster."""

import threading
import time
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from sweeper.core.errors import Stopped
from sweeper.execution.driver import Driver
from sweeper.execution.progress import ProgressListener, ProgressMeter
from sweeper.execution.stage import Stage

if TYPE_CHECKING:
    from sweeper.config.job import Runtime
    from sweeper.model.hardware import Footprint
    from sweeper.model.loading import EngineLoader


@dataclass(frozen=True, kw_only=True)
class ReplicaSpec:
    """The model that an experiment needs, and the hardware that its job asks for."""

    loader: "EngineLoader"
    footprint: "Footprint"
    requested_engine: str
    """The job's own word. The loader has what the job's goal and model leave of that choice."""
    device: str
    gpus: int | None
    replicas: int | None
    address: str | None
    runtime: "Runtime"
    run_name: str
    """Labels the metrics."""


class Executor(ABC):
    """Runs stages on a model. It serves any number of experiments in turn, until it is closed."""

    spec: ReplicaSpec
    """The one that was last prepared."""

    def __init__(self, progress: ProgressListener | None = None) -> None:
        self.progress = progress
        self.stop = threading.Event()
        """Set it to end the running stage with `Stopped`, once its results are stored."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check_location(self, location: str) -> None:  # noqa: B027
        """Refuse a run folder that would not outlive the work."""

    def prepare(self, spec: ReplicaSpec) -> None:
        """Say which model the next stages need. It is loaded when one of them has work."""
        self.spec = spec

    def run(self, stage: Stage, *listeners: ProgressListener) -> None:
        """Work until the stage is finished, and commit its results at intervals and at the end."""
        if not stage.remaining:
            return
        interval = self.spec.runtime.commit_seconds
        with self._start_driver(stage) as driver, ExitStack() as ending:
            shown = [] if self.progress is None else [self.progress]
            meter = ProgressMeter(driver, [*listeners, *shown])
            ending.callback(meter.sample, is_last=True)
            ending.callback(stage.commit)
            commit_at = time.monotonic() + interval
            while stage.remaining:
                if self.stop.is_set():
                    raise Stopped("Stopped. What was finished is stored; the same command resumes.")
                driver.step()
                if time.monotonic() >= commit_at:
                    stage.commit()
                    commit_at = time.monotonic() + interval
                meter.sample()

    @abstractmethod
    def close(self) -> None:
        """Let go of the model, and of all that was started for it."""

    @abstractmethod
    def _start_driver(self, stage: Stage) -> AbstractContextManager[Driver]:
        """Make the model available for one stage."""
