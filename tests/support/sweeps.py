"""Many small sweeps on one executor, stopped where a test wants."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest

from actors.executor import RayExecutor
from sweeper import RunError, open_run
from sweeper.execution.local import LocalExecutor
from sweeper.experiments.audit import AuditExperiment
from sweeper.experiments.base import run_experiment
from sweeper.experiments.stages import ClimbStage
from sweeper.experiments.study import StudyExperiment
from sweeper.experiments.sweep import SweepExperiment
from sweeper.experiments.universal import UniversalExperiment
from sweeper.planning.request import make_request


def sweep(request, executor):
    return open_run(run_experiment(SweepExperiment(request), executor))


def audit(run, sample, factor, overrides, executor):
    return run_experiment(AuditExperiment(run, sample, factor, overrides), executor)


def universal(request, holdout, executor):
    return run_experiment(UniversalExperiment(request, holdout), executor)


def study(variants, executor):
    return run_experiment(StudyExperiment(variants), executor)


def local_executor(stand_in=None):
    """Runs in this process, on `stand_in` or else on the engine that the job names."""
    return LocalExecutor(stand_in and (lambda: nullcontext(stand_in)))


def sweep_on_ray(job, loader):
    with RayExecutor(loader) as executor:
        return sweep(make_request(job, {}), executor)


@contextmanager
def sweeping(stand_in=None, make_executor=local_executor):
    """Gives `run(job or folder, out, stop_after attempts, **overrides)`."""
    with make_executor(stand_in) as executor:

        def run(job, out=None, stop_after=None, **overrides):
            request = make_request(job, overrides | ({"out": out} if out else {}))
            if stop_after is None:
                return sweep(request, executor)
            finish, taken = ClimbStage.finish, []

            def stopping(stage, key, value):
                if len(taken) < stop_after:
                    taken.append(key)
                    finish(stage, key, value)
                else:
                    executor.stop.set()

            with (
                patch.object(ClimbStage, "finish", stopping),
                pytest.raises(RunError, match="Stopped"),
            ):
                sweep(request, executor)
            executor.stop.clear()
            return open_run(request.job.out)

        run.executor = executor
        yield run


def attempts_of(run):
    """Without the columns that only number the pairs."""
    return set(map(repr, run.attempts().drop("row", "order").rows()))


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
