"""Many runs in one job."""

import json

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from jobs.options import list_shipped_studies
from sweeper import InputError, Job, RunError, open_run
from sweeper.config.study import load_study
from sweeper.execution.local import LocalExecutor
from sweeper.experiments.stages import ClimbStage
from sweeper.model import pretrained
from sweeper.model.source import ModelSource
from sweeper.planning.planner import make_plan
from tests.support import models
from tests.support.helpers import write_pairs
from tests.support.studies import BASE, save_models, written
from tests.support.sweeps import study, sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")

BASE |= {"bos": False, "replicas": 1}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("study"))


def test_a_stopped_study_starts_no_more_runs_and_resumes(home, tmp_path, monkeypatch):
    variants = load_study(written(home, {"seed": [0, 1]}, model="small"), {"out": tmp_path})
    with LocalExecutor() as executor:
        with monkeypatch.context() as patch, pytest.raises(RunError, match="Stopped"):
            patch.setattr(ClimbStage, "finish", lambda *_: executor.stop.set())
            study(variants, executor)
        assert len(list(tmp_path.glob("*/manifest.json"))) == 1
        executor.stop.clear()
        runs = study(variants, executor).status()["runs"]
    assert [run["status"]["ended"] for run in runs] == ["done", "done"]


@pytest.mark.thorough
def test_a_study_has_one_dtype_and_one_margin(home, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(pretrained, "_FULL_PRECISION_UP_TO", 320_000)
    sizes = [pretrained.inspect_model(ModelSource(str(home / name))) for name in ("small", "large")]
    assert {facts.dtype("auto") for facts in sizes} == {"float32", "bfloat16"}
    names = [facts.source.name for facts in sorted(sizes, key=lambda facts: facts.shape.parameters)]

    def settings(out, *models):
        assert (
            cli("study", written(tmp_path, {"model": models}, budget=200), "--out", out).code == 0
        )
        identities = (open_run(path).manifest["identity"] for path in out.glob("model=*"))
        return [(identity["dtype"], identity["min_margin"]) for identity in identities]

    assert settings(tmp_path / "both", *names) == [("bfloat16", 0.25)] * 2
    settings(tmp_path / "grown", names[0])
    assert settings(tmp_path / "grown", *names) == [("float32", 0.0001)] * 2


def test_plan_adds_up_a_study(home, cli):
    file = written(home, {"model": ["small", "large"], "pairs.states": [2, 4]})
    plan = json.loads(cli("plan", file, "--json").out)
    assert [run["plan"]["pairs"] for run in plan["runs"]] == [2, 4, 2, 4]
    assert plan["model_tokens_at_most"] == 12 * BASE["budget"] * 1.25  # with the audits
    assert "model=large,pairs.states=4" in cli("plan", file).out
    assert "sweeper study" in cli("run", file, "--out", home / "never").err
    assert cli("plan", written(home, {"model": ["small", "./gone"]})).code == 2


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (None, "needs 'vary'"),
        ({"seed": 3}, "vary.seed should be a list"),
        ({"seed": []}, "vary.seed should be a list"),
        ({"seed": [1, 1]}, "has 1 twice"),
        ({"sead": [1]}, "Did you mean 'seed'"),
        ({"seed": [1, -1]}, "For seed: -1"),
        ({"out": ["a"]}, "cannot be varied"),
        ({"limit": [1, 2]}, "a flag cannot change it"),
        ({"seed": list(range(40)), "max_k": list(range(1, 41))}, "1,600 combinations"),
    ],
)
def test_a_wrong_study_is_refused_whole(tmp_path, vary, message):
    with pytest.raises(InputError, match=message):
        load_study(written(tmp_path, vary), {"limit": 3})


@pytest.mark.parametrize(
    ("vary", "flags"),
    [
        ({"revision": ["step1", "step2"]}, {"model": "another/model"}),
        (
            {"prompt": [{"placement": "before"}, {"placement": "after"}]},
            {"prompt.placement": "after"},
        ),
        ({"pairs.states": [2, 4]}, {"pairs.file": "pairs.csv"}),
    ],
)
def test_a_flag_cannot_undo_what_is_varied(tmp_path, vary, flags):
    with pytest.raises(InputError, match="a flag cannot change it"):
        load_study(written(tmp_path, vary), flags)
    assert len(load_study(written(tmp_path, vary), {"prompt.forbid_target": True})) == 2


def test_the_shipped_studies_load():
    sizes = {name: len(load_study(path, {})) for name, path in list_shipped_studies().items()}
    assert sizes == {"paper-panel": 9, "pythia-sizes": 6, "smollm2-reasoning": 2}


def test_words_give_every_tokenizer_the_same_text(home):
    pairs = {"states": 10, "lengths": [2, 5], "unit": "word", "target_lengths": [1, 2]}
    small, large = (
        make_plan(Job(model=str(home / name), bos=False, pairs=pairs)).pairs({})
        for name in ("small", "large")
    )
    texts = [frame.select(pl.col("x0").str.strip_chars(), "y").rows() for frame in (small, large)]
    assert texts[0] == texts[1]
    assert {(len(x0.split()), len(y.split())) for x0, y in texts[0]} == {
        (state, target) for state in (2, 5) for target in (1, 2)
    }
    corpus = " ".join(models.corpus().split()) + " "
    assert all(f"{x0}{y} " in corpus for x0, y in texts[0])


def test_new_runs_get_the_default_budget_that_the_earlier_ones_had(tiny, tmp_path, monkeypatch):
    job = {"model": tiny, "pairs": write_pairs(tmp_path / "p.jsonl", 2), "audit": 0}

    def vary(lengths):
        (file := tmp_path / "study.yaml").write_text(json.dumps(job | {"vary": {"max_k": lengths}}))
        return study(load_study(file, {"out": str(tmp_path / "study")}), run.executor)

    with sweeping(StandIn(steering=1)) as run:
        with monkeypatch.context() as earlier:
            earlier.setattr("sweeper.planning.ladder.DEFAULT_TRIES", 950)
            vary([2])
        assert [each.status()["tries"]["count"] for each in vary([2, 3]).runs.values()] == [950] * 2
