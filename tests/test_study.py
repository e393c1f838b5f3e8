"""Many runs in one job, on real Ray."""

import json

import polars as pl
import pytest
import ray

from actors.executor import RayExecutor
from jobs.options import list_shipped_studies
from sweeper import InputError, Job, RunError, open_run
from sweeper.config.study import load_study
from sweeper.experiments.stages import ClimbStage
from sweeper.model import pretrained
from sweeper.model.source import ModelSource
from sweeper.planning.plan import make_plan
from sweeper.report.aggregates import ReportedRun
from sweeper.report.paired_diff import compare_pairs
from tests.support import models
from tests.support.sweeps import files_of, study

BASE = {"pairs": {"states": 6, "lengths": [3], "unit": "word"}, "budget": 1500, "max_k": 3}
BASE |= {"bos": False, "replicas": 1}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds two models with different tokenizers."""
    folder = tmp_path_factory.mktemp("study")
    models.save_tiny(folder / "small")
    models.tiny_model("llama", rows=400).save_pretrained(folder / "large")
    models.spaced_tokenizer().save_pretrained(folder / "large")
    return folder


def written(folder, vary, **keys):
    (folder / "study.yaml").write_text(json.dumps({**BASE, **keys, "vary": vary}))
    return folder / "study.yaml"


@pytest.mark.lengthy
def test_a_study_loads_each_model_once_outlives_a_failure_and_grows(home, cli, monkeypatch):
    starts, init = [], ray.init
    monkeypatch.setattr(ray, "init", lambda **keys: starts.append(init(**keys)))
    out, vary = home / "out", {"seed": [0, 1], "model": ["small", "./gone", "large"]}
    done = cli("study", written(home, vary), "--out", out)
    assert (done.code, done.err.count("Engine:"), len(starts)) == (1, 2, 1)
    assert "2 of 6 runs failed" in done.err
    table = pl.read_csv(out / "report/study.csv")
    assert table["model", "seed"].rows() == [(m, s) for s in (0, 1) for m in ("small", "large")]
    for row in table.to_dicts():
        rows = open_run(out / row["run"]).results()
        assert row["reach_2"] == pytest.approx((rows["k"] <= 2).sum() / 6)
        assert row["mean_k"] == pytest.approx(rows["k"].fill_null(4).mean())
        bits = {"small": 8.2288, "large": 8.6439}[row["model"]]
        assert row["mean_bits"] == pytest.approx(bits * row["mean_k"], rel=1e-4)
        assert row["model_tokens"] == rows["model_tokens"].sum()
    spread = pl.read_csv(out / "report/study_over_seeds.csv").filter(model="small")
    assert spread["mean_k_sd"][0] == pytest.approx(table.filter(model="small")["mean_k"].std())
    assert {"study_by_model.pdf", "epsilon_by_bits.png"} <= {p.name for p in out.glob("report/*")}
    states = json.loads(cli("status", out, "--json").out)["runs"]
    assert [bool(run["error"]) for run in states] == [False, True, False] * 2
    assert "not started" not in cli("status", out).out
    for command in (("run", out), ("run", "--out", out), ("export", out, "--to", home / "x.csv")):
        assert "holds a study" in cli(*command).err

    small, large = (ReportedRun(m, open_run(out / f"seed=0,model={m}")) for m in ("small", "large"))
    assert small.rows["y_ids"].to_list() != large.rows["y_ids"].to_list()
    assert (compare_pairs(small, large).pairs, compare_pairs(small, large).unpaired) == (
        6,
        (0, 0),
    )

    before = files_of(out / "seed=0,model=small/attempts")
    vary = {"model": ["small"], "seed": [0], "pairs": {"unit": ["word", "token"]}}
    assert cli("study", written(home, vary), "--out", out, "--k", 1).code == 0
    assert files_of(out / "seed=0,model=small/attempts") == before
    table = pl.read_csv(out / "report/study.csv")
    assert table["run"].to_list() == ["seed=0,model=small", "model=small,seed=0,pairs.unit=token"]
    assert "reach_2" not in table.columns
    assert not (out / "report/study_over_seeds.csv").read_text().count("large")
    # The same spans, cut by tokens: other texts, which must not be set against each other.
    by_tokens = ReportedRun("by tokens", open_run(out / table["run"][1]))
    difference = compare_pairs(by_tokens, large)
    assert difference.pairs == 0
    assert difference.unpaired == (by_tokens.rows["pair_id"].n_unique(), 6)


def test_a_stopped_study_starts_no_more_runs_and_resumes(home, tmp_path, monkeypatch):
    variants = load_study(written(home, {"seed": [0, 1]}, model="small"), {"out": tmp_path})
    with RayExecutor() as executor:
        with monkeypatch.context() as patch, pytest.raises(RunError, match="Stopped"):
            patch.setattr(ClimbStage, "finish", lambda *_: executor.stop.set())
            study(variants, executor)
        assert len(list(tmp_path.glob("*/manifest.json"))) == 1
        executor.stop.clear()
        runs = study(variants, executor).status()["runs"]
    assert [run["status"]["ended"] for run in runs] == ["done", "done"]


def test_a_study_has_one_dtype_and_one_margin(home, tmp_path, cli, shared_ray, monkeypatch):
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
    assert plan["model_tokens_at_most"] == 12 * BASE["budget"]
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
    assert sizes == {"paper-panel": 9, "pythia-sizes": 6}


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
