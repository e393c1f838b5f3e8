"""Surprisal, what each token does, several witnesses, and prompts of the user's own."""

import math

import polars as pl
import pytest
import torch

from sweeper import InputError, Searcher, open_run
from tests.integration.engines import goals
from tests.support import models
from tests.support.sweeps import sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")

TOKENIZER = models.tiny_tokenizer()
STATES = ["The sea is", " a long road", "We went home", "Rain fell on"]
PAIRS = [(state, target) for state in STATES for target in (" a", " the", ",")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="module")
def model(folder):
    return models.load(folder)


@pytest.fixture(scope="module")
def searcher(folder):
    with Searcher(folder, budget=12_000, max_k=5, audit=0) as searcher:
        yield searcher


@pytest.fixture(scope="module")
def swept(searcher):
    return searcher.sweep(PAIRS, progress=False)


def count_bits(model, context, prompt):
    return -goals.log_probability(model, context, prompt, 1).item() / math.log(2)


def measure_margin(model, ids, target):
    logits = model(torch.tensor([ids])).logits[0, -1]
    return (logits[target] - logits[torch.arange(len(logits)) != target].max()).item()


@pytest.mark.parametrize("placement", ["before", "after"])
def test_each_witness_has_its_surprisal_and_what_each_token_does(searcher, model, placement):
    run = searcher.sweep(PAIRS, prompt={"placement": placement}, progress=False)
    witnesses = run.results().filter(pl.col("k") > 0)
    assert {1 if placement == "after" else 3, 2} <= set(witnesses["k"])
    for row in witnesses.iter_rows(named=True):
        prompt, state, (target,) = row["prompt_ids"], row["x0_ids"], row["y_ids"]
        before, after = ([], state) if placement == "before" else (state, [])
        assert row["prompt_surprisal"] == pytest.approx(
            count_bits(model, before or [0], prompt), abs=1e-3
        )
        rest = [before + prompt[:n] + prompt[n + 1 :] + after for n in range(len(prompt))]
        drops = [row["margin"] - measure_margin(model, ids, target) for ids in rest]
        assert min(drops) > row["margin"] - 1e-3  # or a shorter witness would be known
        assert row["margin_drops"] == pytest.approx(drops, abs=1e-3)
    assert run.results().filter(pl.col("k").is_null())["prompt_surprisal"].count() == 0
    assert run.status()["analysis_tokens"] > witnesses["k"].sum()
    assert "explain" not in run.attempts()["method"]


def test_a_stopped_run_and_a_raised_budget_leave_no_witness_unexplained(folder, tmp_path):
    job = {"model": folder, "pairs": {"states": 6, "lengths": [3]}, "max_k": 4, "audit": 0}
    with sweeping() as run:
        # So many results are its attempts and all but one of its explanations.
        whole = run(job, tmp_path / "whole", budget=3000)
        steps = (
            whole.attempts().filter(pl.col("model_tokens") > 0).height
            + (whole.results().unique("pair_id")["k"] > 0).sum()
            - 1
        )
        assert run(job, tmp_path / "run", budget=3000, stop_after=steps).status()["pending"] == 1
        assert run(tmp_path / "run").results().equals(whole.results())
        results = run(job, tmp_path / "run", budget=30_000).results().drop_nulls("k")
    assert results["k"].sum() != whole.results()["k"].sum()
    assert results["k"].max() > 0
    assert results["margin_drops"].list.len().cast(pl.Int32).equals(results["k"], check_names=False)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"goal": {"reasoning": {"tokens": 2}}},
    ],
    ids=["fast", "reasoning"],
)
def test_a_limit_on_surprisal_holds_for_every_witness(searcher, swept, model, cli, keys):
    rates = swept.results().filter(pl.col("k") > 0).select(pl.col("prompt_surprisal") / pl.col("k"))
    assert rates.to_series().median() > 8  # so the limit is not met by chance
    run = searcher.sweep(PAIRS, prompt={"max_surprisal": 7}, progress=False, **keys)
    witnesses = run.results().filter(pl.col("k") > 0)
    assert witnesses.height >= 2
    assert all(
        count_bits(model, [0], prompt) <= 7 * len(prompt)
        for prompt in witnesses["prompt_ids"].to_list()
    )
    assert run.results()["model_tokens"].max() <= 12_000
    assert not run.results()["proved_unreachable_k1"].any()
    assert cli("verify", run.location).out.startswith("0 of")


def test_the_report_draws_epsilon_against_surprisal(swept, cli):
    cli("report", swept.location)
    points = pl.read_csv(f"{swept.location}/report/epsilon_by_surprisal.csv")
    bits = swept.results()["prompt_surprisal"].fill_null(math.inf)
    assert points.height > 3
    for limit, epsilon in points["surprisal", "epsilon"].rows():
        assert epsilon == pytest.approx((bits > limit).mean())


def test_several_witnesses_differ_and_all_hold(searcher, swept, model):
    pair = swept.results().filter(pl.col("k") > 1).row(0, named=True)
    single = searcher.reach(pair["x0"], pair["y"], budget=90_000)
    outcome = searcher.reach(pair["x0"], pair["y"], witnesses=4, budget=90_000)
    prompts = [witness.prompt_ids for witness in outcome.witnesses]
    assert (len(set(map(tuple, prompts))), prompts[0]) == (4, single.prompt_ids)
    assert all(
        models.generates(model, prompt + pair["x0_ids"], pair["y_ids"]) for prompt in prompts
    )
    assert single.model_tokens < outcome.model_tokens <= 90_000
    assert len(outcome.margin_drops) == outcome.k
    with pytest.raises(InputError, match="witnesses is a number"):
        searcher.reach("sea", " a", witnesses=0)


@pytest.mark.parametrize("prompt", ["", "over ", " the sea,", [7, 8]])
def test_a_prompt_of_ones_own_is_judged_as_it_is_typed(searcher, model, prompt):
    ids = (
        TOKENIZER.encode(prompt + "the road")
        if isinstance(prompt, str)
        else prompt + TOKENIZER.encode("the road")
    )
    (target,), said = TOKENIZER.encode(" a"), goals.greedy(model, ids, 1)
    trial = searcher.score(prompt, "the road", " a")
    assert (trial.input_ids, trial.said, trial.reached) == (
        ids,
        TOKENIZER.decode(said),
        said == [target],
    )
    assert trial.margin == pytest.approx(measure_margin(model, ids, target), abs=1e-3)
    assert trial.probability == pytest.approx(
        goals.log_probability(model, ids, [target], 1).exp().item(), abs=1e-4
    )
    assert searcher.score(prompt, "the road", said).reached
    assert not searcher.score(prompt, "the road", said, goal={"avoid": True}).reached


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_export_is_a_table_of_prompts_to_score(searcher, swept, cli, tmp_path, suffix):
    cli("export", swept.location, "--to", file := tmp_path / f"e.{suffix}")
    trials, results = searcher.score(file), swept.results()
    assert trials["reached"].equals(results["k"].is_not_null(), check_names=False)
    assert trials.filter("reached")["margin"].to_list() == pytest.approx(
        results["margin"].drop_nulls().to_list(), abs=1e-3
    )


def test_a_table_keeps_its_other_columns_and_a_runs_goal(searcher, swept):
    rows = [
        {"prompt": text, "x0": "sea", "y": " a", "edit": n} for n, text in enumerate(("so", ""))
    ]
    trials = searcher.score(rows)
    assert trials["prompt", "edit", "reached"].rows() == [("so", 0, False), ("", 1, False)]
    avoiding = searcher.sweep(PAIRS[:1], goal={"avoid": True}, progress=False)
    assert searcher.score(rows, run=open_run(avoiding.location))["reached"].all()
    with pytest.raises(InputError, match="prompt is not the text of prompt_ids"):
        searcher.score(swept.results().with_columns(pl.col("prompt") + "!"))
    with pytest.raises(InputError, match="needs a column prompt"):
        searcher.score(PAIRS)
