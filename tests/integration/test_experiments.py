"""The one path of every kind of run, and those kinds as a `Searcher` offers them."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.stand_in import StandIn
from sweeper import InputError, Job, Progress, RunError, Searcher, open_run
from sweeper.core.errors import Stopped
from sweeper.execution.local import LocalExecutor
from sweeper.execution.stage import TaskList
from sweeper.experiments.base import Experiment, run_experiment
from sweeper.experiments.stages import ClimbStage
from sweeper.planning.request import make_request
from sweeper.planning.resolved_job import resolve_job
from sweeper.search.methods.registry import BUILT_IN
from sweeper.store.task_log import TaskLog
from tests.support import models
from tests.support.helpers import thorough, write_pairs
from tests.support.sweeps import files_of, sweep

STATES = [[token, token + 1, token + 2] for token in range(60, 70)]


@dataclass(frozen=True)
class Flaky:
    key: str
    failures: list

    def work(self, engine, constraints):
        if self.failures:
            raise self.failures.pop()
        return engine.name
        yield


class Toy(Experiment):
    """A kind of run that nothing else knows of."""

    kind = "toy"

    def __init__(self, model, failures=0, children=()):
        self.model, self.failures, self._children = model, [OSError("no")] * failures, children

    def validate(self):
        self.resolved = resolve_job(Job(model=self.model))
        self.replica_spec = self.resolved.make_replica_spec(4)

    def stages(self):
        self.stage = TaskList(self.resolved.constraints, "tasks", [Flaky("a", self.failures)])
        yield self.stage

    def children(self):
        return self._children

    def result(self):
        return self.stage.results


@pytest.fixture
def executor():
    return LocalExecutor(lambda: nullcontext(StandIn()))


@pytest.fixture(scope="module")
def steerable(tmp_path_factory):
    return models.save_steerable(tmp_path_factory.mktemp("steerable"), [40, 41, 42, 43, 44, 45])


@pytest.fixture(params=["loaded", *thorough("named")])
def make_searcher(request):
    def make(folder, **job):
        if request.param == "named":
            return Searcher(folder, **job)
        return Searcher(models.load(folder), models.tiny_tokenizer(), **job)

    return make


def test_a_task_in_this_process_has_three_tries(tiny, executor):
    assert run_experiment(Toy(tiny, failures=2), executor) == {"a": "stand-in"}
    with pytest.raises(RunError, match="failed each time that it was tried: OSError: no"):
        run_experiment(Toy(tiny, failures=3), executor)


def test_children_run_after_their_parent_and_their_failure_is_its_own(tiny, executor):
    child = Toy(tiny)
    with pytest.raises(RunError, match="failed each time"):
        run_experiment(Toy(tiny, children=[child, Toy(tiny, failures=3)]), executor)
    assert child.result() == {"a": "stand-in"}


def test_a_run_in_this_process_shows_its_figures_stops_and_resumes(tiny, tmp_path, executor):
    job = {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 20), "budget": 600}
    request, seen = make_request(job, {"out": tmp_path / "run"}), []
    executor.progress = lambda progress: (seen.append(progress), executor.stop.set())
    with pytest.raises(Stopped):
        sweep(request, executor)
    status = open_run(tmp_path / "run").status()
    assert (status["ended"], status["pending"]) == ("stopped", 20 - seen[-1].done)
    (lease,) = (tmp_path / "run/lease").iterdir()
    assert json.loads(lease.read_text())["figures"] == seen[-1].figures
    executor.progress = None
    executor.stop.clear()
    calm = sweep(make_request(job, {"out": tmp_path / "calm"}), executor)
    assert sweep(request, executor).results().equals(calm.results())


def test_progress_is_shown_hidden_or_given_to_a_function(tiny, tmp_path, capsys):
    searcher, pairs, seen = Searcher(tiny, budget=300, audit=0), [("a", " b"), ("b", " c")], []
    searcher.sweep(pairs)
    assert "2/2 pairs" in capsys.readouterr().err
    searcher.sweep(pairs, progress=False)
    searcher.sweep(pairs, progress=seen.append)
    assert "pairs" not in capsys.readouterr().err
    assert all(isinstance(progress, Progress) for progress in seen)
    assert [progress.is_last for progress in seen] == [False] * (len(seen) - 1) + [True]
    assert (seen[0].done, seen[-1].done, seen[-1].total, seen[-1].unit) == (0, 2, 2, "pairs")
    with pytest.raises(InputError, match="progress should be True, False or a function"):
        searcher.sweep(pairs, out=tmp_path / "run", progress="bar")
    assert not (tmp_path / "run").exists()


def test_a_searcher_audits_a_run_with_that_runs_own_settings(make_searcher, tiny, tmp_path):
    model, state = models.load(tiny), [40, 41, 42]
    tops = model(torch.tensor([[token, *state] for token in range(300)])).logits[:, -1].argmax(1)
    exact = {*tops.tolist(), int(model(torch.tensor([state])).logits[0, -1].argmax())}
    targets = [*sorted(exact)[:6], *sorted(set(range(300)) - exact)[:2]]
    run = make_searcher(tiny).sweep(
        [(state, [target]) for target in targets],
        out=tmp_path,
        budget=300,
        audit=0,
        ladder=[{"method": "random", "k": 1}],
    )
    other = make_searcher(tiny, budget=5, seed=9, prompt={"forbid_target": True})
    findings = other.audit(run)
    point = findings["curve"][1]
    assert (point["audited"], point["low"], point["high"]) == (0.25, 0.25, 0.25)
    assert (point["epsilon"] > 0.25, findings["budget"]) == (True, "3,000 model tokens")
    before = files_of(next((tmp_path / "audits").iterdir()) / "attempts")
    assert other.audit(tmp_path, sample=np.int64(50), factor=np.int64(10)) == findings
    assert files_of(next((tmp_path / "audits").iterdir()) / "attempts") == before


def test_an_audit_on_other_weights_is_refused(make_searcher, tiny, steerable, tmp_path):
    run = make_searcher(tiny).sweep([("a", " b")], out=tmp_path, budget=200, audit=0)
    with pytest.raises(InputError, match=r"would not audit.*model was"):
        make_searcher(steerable).audit(run)
    assert not (tmp_path / "audits").exists()


def test_a_searcher_finds_one_prompt_for_many_pairs(make_searcher, steerable):
    searcher = make_searcher(steerable, max_k=2, budget=3000, prompt={"placement": "after"})
    findings = searcher.universal([(state, [40]) for state in STATES], budget=3000)
    assert (findings["out"], len(findings["held_out_rows"])) == (None, 3)
    model, last = models.load(steerable), findings["prompts"][-1]
    hits = [models.generates(model, state + last["prompt_ids"], [40]) for state in STATES]
    held_out = sum(hits[row] for row in findings["held_out_rows"])
    assert last["held_out"] == pytest.approx(held_out / 3)
    assert last["searched"] == pytest.approx((sum(hits) - held_out) / 7)
    assert last["searched"] > findings["prompts"][0]["searched"]


def test_an_interrupted_universal_search_resumes_beside_its_sweep(
    make_searcher, steerable, tmp_path, monkeypatch
):
    searcher = make_searcher(steerable, max_k=2, budget=3000)
    pairs, add = [(state, [40 + state[0] % 2]) for state in STATES], TaskLog.add
    whole = searcher.universal(pairs, budget=3000, holdout=0.5)
    searcher.sweep(pairs, out=tmp_path, budget=200)

    def interrupted(log, key, result):
        add(log, key, result)
        if key == "2/0":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TaskLog, "add", interrupted)
        searcher.universal(pairs, budget=3000, holdout=0.5, out=tmp_path)
    resumed = searcher.universal(pairs, budget=3000, out=tmp_path)
    assert resumed["out"] == f"{tmp_path}/universal"
    assert all(point["per_pair"] is not None for point in resumed["prompts"])
    assert [point | {"per_pair": None} for point in resumed["prompts"]] == whole["prompts"]
    assert resumed["model_tokens"] == whole["model_tokens"]


def test_a_universal_search_takes_a_runs_pairs_and_job(steerable, tmp_path):
    searcher = Searcher(steerable, max_k=1, budget=100, prompt={"placement": "after"})
    pairs = [(state, [40]) for state in STATES[:4]]
    alone, run = searcher.universal(pairs, budget=900), searcher.sweep(pairs, out=tmp_path)
    beside = Searcher(steerable).universal(run, budget=900)
    assert beside["out"] == f"{tmp_path}/universal"
    assert [point | {"per_pair": None} for point in beside["prompts"]] == alone["prompts"]
    assert searcher.universal(tmp_path, progress=pytest.fail) == beside


def test_a_searchers_budget_is_not_that_of_a_universal_search(steerable, tmp_path):
    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Searcher(steerable, budget=100).universal(
            [(state, [40]) for state in STATES], out=tmp_path, progress=interrupt
        )
    assert json.loads((tmp_path / "manifest.json").read_text())["identity"]["budget"] is None


def test_a_loaded_model_is_told_why_it_cannot_audit_a_named_ones_run(tiny, tmp_path):
    run = Searcher(tiny).sweep([("a", " b")], out=tmp_path, budget=200)
    with pytest.raises(InputError, match="began with a model that was given by name"):
        Searcher(models.load(tiny), models.tiny_tokenizer()).audit(run)


def test_the_search_for_one_pair_is_not_tried_again(tiny, monkeypatch):
    calls = []

    def failing(context):
        calls.append(context.k)
        raise OSError("no")
        yield

    monkeypatch.setitem(BUILT_IN, "random", failing)
    with pytest.raises(RunError, match="The search failed: OSError: no"):
        Searcher(tiny).reach([40, 41], [7], ladder=[{"method": "random", "k": 1}])
    assert calls == [1]


def test_a_searcher_explores_exactly_at_one_token(make_searcher, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, state = models.load(tiny), models.tiny_tokenizer().encode("the sea")
    tops = model(torch.tensor([[token, *state] for token in range(300)])).logits[:, -1].argmax(1)
    exact = {*tops.tolist(), int(model(torch.tensor([state])).logits[0, -1].argmax())}
    searcher = make_searcher(tiny, budget=5)  # which is for a pair, and so does not apply
    findings = searcher.explore("the sea", k=np.int64(2), budget=3000)
    assert (findings["out"], list(Path().iterdir())) == (None, [])
    assert {token["y_id"] for token in findings["reachable"] if token["k"] <= 1} == exact
    assert findings["sizes"][2]["size"] > len(exact)
    for token in findings["reachable"]:
        assert models.generates(model, token["prompt_ids"] + state, [token["y_id"]])
    stored = searcher.explore(state, k=1, out="run")
    assert (stored["out"], stored["sizes"]) == ("run", findings["sizes"][:2])
    assert searcher.explore(state, k=1, out="run", progress=pytest.fail) == stored


def test_a_pair_that_fails_once_in_this_process_is_not_lost(tiny, monkeypatch):
    take, failures = ClimbStage.take, [OSError("no")]

    @dataclass
    class FailsOnce:
        task: object
        key: str

        def work(self, engine, constraints):
            if failures:
                raise failures.pop()
            return (yield from self.task.work(engine, constraints))

    monkeypatch.setattr(
        ClimbStage, "take", lambda *given: [FailsOnce(t, t.key) for t in take(*given)]
    )
    status = Searcher(tiny).sweep([("a", " b")], budget=300).status()
    assert (failures, status["failed"], status["pending"]) == ([], 0, 0)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda s: s.audit(5), "needs a Run or its folder"),
        (lambda s: s.audit("/no/such/run"), "is not a run folder"),
        (lambda s: s.audit(s.sweep([("a", " b")]), sample=0), "The sample is"),
        (lambda s: s.audit(s.sweep([("a", " b")]), factor="2"), "should be 1 or more"),
        (lambda s: s.audit(s.sweep([("a", " b")]), budget=9), "sets 'budget' itself"),
        (lambda s: s.universal([("a", " b")]), "none can be held out"),
        (lambda s: s.universal([("a", " b")], holdout="half"), "is a share"),
        (lambda s: s.explore("a", k=0), "longest prompt"),
        (lambda s: s.explore(None), "x0 should be text"),
        (lambda s: s.explore("a", goal={"avoid": True}), "takes no goal"),
    ],
)
def test_a_wrong_argument_is_an_input_error_that_names_it(tiny, wrong, cause):
    with pytest.raises(InputError, match=cause):
        wrong(Searcher(tiny, budget=300))
