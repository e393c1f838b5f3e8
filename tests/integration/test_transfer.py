"""Witnesses on other models, and comparisons between runs."""

import json
import shutil
from itertools import product

import numpy as np
import polars as pl
import pytest
import transformers
from scipy.stats import binomtest

import sweeper
from sweeper import InputError, Searcher
from sweeper.results.intervals import compute_paired_p
from tests.support import chats, models, studies
from tests.support.reports import Page, imported
from tests.support.sweeps import files_of, sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")

STATES = ["The sea is", "A long road", "We went home", "Rain fell on", "It was", "Then she"]
TARGETS = [" a", " the", ","]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two models that say only the targets, and whose tokenizers differ."""
    folder = tmp_path_factory.mktemp("transfer")
    for name, tokenizer in (
        ("bytes", models.tiny_tokenizer()),
        ("spaced", models.spaced_tokenizer()),
    ):
        model = models.tiny_model("llama", rows=400)
        said = [tokenizer.encode(f"so{text}", add_special_tokens=False)[-1] for text in TARGETS]
        model.lm_head.weight[np.setdiff1d(range(400), said)] = 0
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def run(home):
    searcher = Searcher(home / "bytes", budget=3000, max_k=3, prompt={"ascii_only": True})
    return searcher.sweep(list(product(STATES, TARGETS)), out=home / "run", progress=False)


def count_plainly(folder, results):
    model, tokenizer = models.load(folder), transformers.AutoTokenizer.from_pretrained(folder)

    def says(text, target):
        ids = tokenizer.encode(text)
        return models.generates(model, ids, tokenizer.encode(text + target)[len(ids) :])

    rows = results.filter(pl.col("k") > 0)["prompt", "x0", "y"].rows()
    needed = [(prompt, x0, y) for prompt, x0, y in rows if not says(x0, y)]
    held = sum(says(prompt + x0, y) for prompt, x0, y in needed)
    return {"witnesses": len(rows), "already": len(rows) - len(needed), "held": held}


def test_witnesses_are_typed_into_each_model_and_the_result_is_kept(home, run, cli):
    command = ("transfer", run.location, "--model", home / "spaced", "--model", home / "bytes")
    other, own = json.loads(cli(*command, "--json").out)
    for findings, name in ((other, "spaced"), (own, "bytes")):
        assert findings["model"] == str(home / name)
        assert count_plainly(home / name, run.results()).items() <= findings.items()
    assert (own["already"], other["already"] > 0) == (0, True)
    assert own["control"] < own["held"]
    stored = {path: data for path, data in files_of(home / "run").items() if "tasks" in path.parts}
    assert json.loads(cli(*command, "--json").out) == [other, own]
    assert Searcher(home / "spaced").transfer(run, progress=False) == other
    assert {p: d for p, d in files_of(home / "run").items() if "tasks" in p.parts} == stored
    assert "control" in cli(*command).out
    cli("report", run.location)
    matrix = pl.read_csv(home / "run/report/transfer.csv")
    assert matrix["held"].sum() == other["held"] + own["held"]
    unspelt = count_plainly(home / "spaced", run.results().filter(~pl.col("spells_target")))
    assert matrix.filter(model="spaced")["run", "unspelt", "unspelt_held"].rows() == [
        ("run", unspelt["witnesses"] - unspelt["already"], unspelt["held"])
    ]
    text, needed = Page(home / "run/report/index.html").text, other["witnesses"] - other["already"]
    assert f"works in {other['held']} of {needed} cases" in text and "not been tried" not in text
    assert not any(str(home).encode() in data for data in files_of(home / "run").values())


def test_a_transfer_on_ray_agrees(shared_ray, ray_cli, home, tmp_path):
    run = Searcher(home / "spaced", budget=2000).sweep(
        [(STATES[0], y) for y in TARGETS], out=tmp_path, progress=False
    )
    (findings,) = json.loads(
        ray_cli("transfer", tmp_path, "--model", home / "bytes", "--replicas", 1, "--json").out
    )
    assert count_plainly(home / "bytes", run.results()).items() <= findings.items()


def test_verify_takes_only_the_runs_own_model_and_transfer_only_a_finished_sweep(
    home, run, cli, tmp_path
):
    refusal = cli("verify", run.location, "--model", home / "spaced")
    assert (refusal.code, "'sweeper transfer'" in " ".join(refusal.err.split())) == (2, True)
    with sweeping() as sweep:
        unfinished = sweep(run.location, tmp_path / "part", stop_after=3)
    with pytest.raises(InputError, match="pending"):
        Searcher(home / "spaced").transfer(unfinished)


def test_a_study_of_models_has_the_whole_matrix_and_compares_over_seeds(home, cli, tmp_path):
    pairs = {"states": 8, "lengths": [3], "unit": "word", "y": " a"}
    file = studies.written(home, {"model": ["bytes", "spaced"], "seed": [0, 1]}, pairs=pairs)
    assert cli("study", file, "--out", tmp_path).code == 0
    matrix = pl.read_csv(tmp_path / "report/transfer.csv")
    assert (matrix.height, matrix["is_own_model"].sum()) == (8, 4)
    assert pl.read_csv(tmp_path / "report/paired_difference.csv").n_unique(["run", "against"]) >= 2
    shutil.rmtree(next(tmp_path.glob("*/transfers/*")))
    cli("report", tmp_path)
    assert "not been tried on some of the models" in Page(tmp_path / "report/index.html").text
    sides = [sweeper.select_runs(tmp_path, model=name) for name in ("bytes", "spaced")]
    pooled, each = (
        sweeper.compare(*sides),
        [sweeper.compare(*runs) for runs in zip(*sides, strict=True)],
    )
    for column in ("pairs", "only_a", "only_b"):
        assert pooled[column].equals(each[0][column] + each[1][column])
    assert pooled["pairs"][0] == 16
    assert "These runs differ" not in Page(tmp_path / "report/index.html").text
    with pytest.raises(InputError, match="one run for each seed"):
        sweeper.compare(sides[0], sides[1][0])
    with pytest.raises(InputError, match="does not vary 'budget'"):
        sweeper.select_runs(tmp_path, budget=1)


def test_a_comparison_counts_the_discordant_pairs_and_has_mcnemars_p(tmp_path):
    def make(name, lengths):
        rows = [("x", [n + 1], "y", [1], k and [5] * k) for n, k in enumerate(lengths)]
        return imported(tmp_path / name, rows)

    a, b = make("a.csv", [1] * 9 + [2] * 3 + [None] * 2), make("b.csv", [2] * 8 + [1] * 3 + [2] * 3)
    frame = sweeper.compare(a, b.location)
    assert frame.columns == ["k", "pairs", "only_a", "only_b", "difference", "low", "high", "p"]
    point = frame.filter(k=1).row(0, named=True)
    assert (point["pairs"], point["only_a"], point["only_b"]) == (14, 8, 2)
    assert point["low"] < point["difference"] == pytest.approx(-6 / 14)
    assert point["p"] == pytest.approx(binomtest(2, 10).pvalue)
    assert sweeper.plot_comparison(frame).axes[0].get_ylabel() == "paired difference in ε"
    stranger = imported(tmp_path / "c.csv", [("z", [99], "y", [1], [5])])
    with pytest.raises(InputError, match="no pair in common"):
        sweeper.compare(a, stranger)


@pytest.mark.parametrize("leads", [[5, 5, 5], [3, -1, 0, 2, 2, -4, 1], [0, 0], [1, -1]])
def test_the_clustered_p_is_that_of_flipping_each_states_sign(leads):
    sums = [abs(np.dot(signs, leads)) for signs in product((1, -1), repeat=len(leads))]
    assert compute_paired_p(leads) == pytest.approx(np.mean(np.array(sums) >= abs(sum(leads))))


def test_typeable_witnesses_hold_again_where_a_tokenizer_adds_a_space(home):
    searcher = Searcher(home / "spaced", budget=3000, max_k=3, prompt={"typeable": True}, audit=0)
    results = searcher.sweep(list(product(STATES, TARGETS)), progress=False).results()
    witnesses = results.filter(pl.col("k") > 0)
    assert witnesses.height > 2
    for table in (witnesses, witnesses.drop("prompt_ids").rename({"prompt": "Prompt"})):
        trials = searcher.score(table)
        assert trials["input_ids"].equals(witnesses["input_ids"])
        assert trials["prompt"].equals(witnesses["prompt"])


def test_a_reply_keeps_its_target_on_the_same_tokenizer_and_one_prompt_has_no_control(home, cli):
    model, tokenizer = (
        models.load(home / "bytes"),
        transformers.AutoTokenizer.from_pretrained(home / "bytes"),
    )
    tokenizer.chat_template = chats.TRIMS
    searcher = Searcher(model, tokenizer, prompt={"placement": "chat_user"}, budget=9000, audit=0)
    pairs = [{"x0": STATES[0], "y_ids": tokenizer.encode(text)} for text in TARGETS[:2]]
    ks = searcher.sweep(pairs, progress=False).results()["k"]
    run = searcher.sweep([pairs[ks.arg_max()]], progress=False)
    findings = searcher.transfer(run, progress=False)
    assert (findings["witnesses"], findings["held"], findings["control"]) == (1, 1, None)
    assert cli("report", run.location).code == 0
