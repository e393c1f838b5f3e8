"""A new kind of run is one file and one line of registration. This file is such a kind."""

from dataclasses import dataclass

import pytest

from sweeper import InputError, open_run
from sweeper.core.constraints import Pair
from sweeper.data.pair_frame import iter_pairs
from sweeper.execution.local import LocalExecutor
from sweeper.experiments.base import Experiment, run_experiment
from sweeper.experiments.stages import LoggedTaskList
from sweeper.planning.planner import plan_from_source
from sweeper.planning.request import make_request, require_out
from sweeper.planning.resolved_job import resolve_job
from sweeper.planning.resume import check_same_job, make_identity
from sweeper.search.verdict import replay_prompt
from sweeper.store.directory import RunDirectory
from sweeper.store.kinds import KINDS, RunKind
from sweeper.store.task_log import TaskLog
from tests.support.helpers import write_pairs


@dataclass(frozen=True)
class MarginTask:
    key: int
    pair: Pair

    def work(self, engine, constraints):
        problem = constraints.problem(self.pair, prompted=False)
        return (yield from replay_prompt(problem, (), constraints.min_margin)).margin


class MarginsExperiment(Experiment[dict[str, float]]):
    """Measures each pair's margin with no prompt."""

    kind = "margins"

    def __init__(self, request):
        self._job = request.job

    def validate(self):
        self.directory = RunDirectory(require_out(self._job), self.kind)
        self._resolved = resolve_job(self._job, self.directory.manifest)
        self._plan = plan_from_source(self._resolved)
        self._kind_keys = {"rows": self._plan.pair_count}
        check_same_job(self._resolved, self.directory.stored, **self._kind_keys)
        self.replica_spec = self._resolved.make_replica_spec(self._plan.longest_pair)

    def stages(self):
        identity = make_identity(self._resolved, self.directory.manifest) | self._kind_keys
        self.writer.save(self._resolved.make_manifest_fields() | {"identity": identity})
        self._log = TaskLog(self.writer)
        tasks = [MarginTask(row, pair) for row, pair in enumerate(iter_pairs(self._plan.rows))]
        yield LoggedTaskList(self._resolved.constraints, "pairs", tasks, self._log)

    def result(self):
        return self._log.results


def measure(source, **overrides):
    with LocalExecutor(starts_quickly=True) as executor:
        request = make_request(source, overrides, MarginsExperiment.kind)
        return run_experiment(MarginsExperiment(request), executor)


@pytest.fixture
def job(tiny, tmp_path):
    return {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 3), "out": tmp_path / "run"}


def test_a_registered_kind_runs_resumes_and_is_told_from_a_sweep(job, monkeypatch):
    monkeypatch.setitem(KINDS, "margins", RunKind("holds margins.", "has no curve."))
    margins = measure(job)
    assert sorted(margins) == ["0", "1", "2"]
    monkeypatch.delattr(MarginTask, "work")  # nothing is done twice
    assert measure(job["out"]) == margins
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        measure(job, seed=1)
    with pytest.raises(InputError, match="holds margins"):
        make_request(job["out"], {})
    with pytest.raises(InputError, match="has no curve"):
        open_run(job["out"])


def test_a_kind_that_is_not_registered_writes_no_folder(job):
    with pytest.raises(AssertionError, match=r"needs a line in store/kinds\.py"):
        measure(job)
    assert not job["out"].exists()
