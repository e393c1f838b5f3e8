"""What every kind of run has in common, and the one path that runs them all."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from sweeper.core.errors import InputError, RunError, Stopped
from sweeper.execution.executor import Executor, ReplicaSpec
from sweeper.execution.progress import Progress
from sweeper.execution.stage import Stage
from sweeper.planning.warnings import log_all
from sweeper.store.directory import RunDirectory, Writer

Result = TypeVar("Result", covariant=True)


class Experiment(ABC, Generic[Result]):
    """One kind of run. An instance is run once, and its constructor only keeps its arguments."""

    kind: ClassVar[str]

    # `validate` sets those of these three that the experiment has.
    directory: RunDirectory | None = None
    """Where it stores its work."""
    replica_spec: ReplicaSpec | None = None
    """The model that its stages need."""
    warnings: Sequence[str] = ()
    """What the job may not have meant."""

    writer: Writer
    """Writes to `directory`. It exists only while the stages run, under the folder's lease."""
    _is_validated = False

    @property
    def location(self) -> str | None:
        """The folder that it writes to."""
        return self.directory.location if self.directory else None

    @abstractmethod
    def validate(self) -> None:
        """Make every check, and change nothing. Raises `InputError`."""

    def validate_once(self) -> None:
        if not self._is_validated:
            self.validate()
            self._is_validated = True

    def stages(self) -> Iterator[Stage]:
        """Yield the work. Each stage is finished before the generator goes on."""
        return iter(())

    def children(self) -> Iterable["Experiment[Any]"]:
        """Yield the experiments that run after the stages, each in its own folder."""
        return ()

    def handle_child_error(self, child: "Experiment[Any]", error: InputError | RunError) -> None:
        """Decide what a child's failure means. By default, it ends this experiment too."""
        raise error

    @abstractmethod
    def result(self) -> Result:
        """Return what the caller gets, once the stages and the children are finished."""


def run_experiment(experiment: Experiment[Result], executor: Executor) -> Result:
    """Check an experiment, run its stages under its folder's lease, and then run its children."""
    experiment.validate_once()
    if experiment.location is not None:
        executor.check_location(experiment.location)
    if experiment.replica_spec is not None:
        executor.prepare(experiment.replica_spec)
    if experiment.directory is None:
        log_all(experiment.warnings)
        for stage in experiment.stages():
            executor.run(stage)
    else:
        _run_under_lease(experiment, experiment.directory, executor)
    for child in experiment.children():
        try:
            run_experiment(child, executor)
        except Stopped:
            raise
        except (InputError, RunError) as error:
            experiment.handle_child_error(child, error)
    return experiment.result()


def _run_under_lease(
    experiment: Experiment[Any], directory: RunDirectory, executor: Executor
) -> None:
    spec = experiment.replica_spec
    retry_seconds = spec.runtime.store_retry_seconds if spec else 0
    with directory.open_for_writing(retry_seconds, executor.stop) as writer:

        def share_progress(progress: Progress) -> None:
            writer.lease.figures = writer.lease.figures | progress.figures

        experiment.writer = writer
        log_all(experiment.warnings)
        for stage in experiment.stages():
            executor.run(stage, share_progress)
        del experiment.writer
