"""Searches, sweeps and bounds on real models from the hub."""

import json

import polars as pl
import pytest
import torch

from actors import run_sweep
from sweeper import reach
from tests.support import models
from tests.support.helpers import data
from tests.support.sweeps import sweeping
from tests.support.vocabularies import vocabulary


def test_the_command_matches_the_twelve_known_figures_for_gpt2(cli, tmp_path):
    state = " take advantage of saints ' days and other"
    done = cli(
        "bounds", "--model", models.GPT2, "--x0", state, "--json", "--plot", tmp_path / "b.png"
    )
    heads = json.loads(done.out)["heads"]
    known = [
        0.8018,
        0.5174,
        0.6256,
        0.1288,
        0.3313,
        0.8613,
        0.8383,
        0.1804,
        0.3584,
        0.5435,
        0.5181,
        0.5609,
    ]
    assert [head["max_control_attention"] for head in heads] == pytest.approx(known, abs=1e-4)
    assert [head["attained_attention"] for head in heads] == pytest.approx(known, abs=1e-4)
    assert all(
        head["paper_vacuous"] and head["attained_radius"] <= head["radius"] for head in heads
    )
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_a_trailing_space_moves_to_the_target_with_a_note(warnings):
    outcome = reach(models.PYTHIA, "The United States of ", "America")
    assert (outcome.k, outcome.x0, outcome.y) == (0, "The United States of", " America")
    (note,) = warnings()
    assert "trailing space has moved" in note


def test_the_template_in_the_docs_needs_no_prompt_for_the_models_own_token():
    model, words = models.load(models.PYTHIA), vocabulary(models.PYTHIA).tokenizer
    ids = words.encode("Q: What is the capital of France?\nHint:\nA:")
    best = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
    prompt = {"template": "Q: {state}\nHint:{prompt}\nA:", "typeable": True}
    outcome = reach(
        models.PYTHIA, "What is the capital of France?", [int(best.indices)], prompt=prompt
    )
    assert (outcome.k, outcome.x0, outcome.typeable) == (0, "What is the capital of France?", True)
    assert outcome.base_loss == pytest.approx(-best.values.item(), abs=1e-3)


@pytest.mark.parametrize("placement", ["chat_system", "chat_user"])
def test_chat_witnesses_hold_under_apply_chat_template_and_generate(placement):
    prompt = {"placement": placement, "typeable": True}
    outcome = reach(models.SMOL_INSTRUCT, " Name a colour.", "Blue", prompt=prompt, budget=6000)
    assert outcome.k > 0
    assert not set(outcome.prompt_ids) & vocabulary(models.SMOL_INSTRUCT).special
    messages = [{"role": "user", "content": outcome.prompt + outcome.x0}]
    if placement == "chat_system":
        messages = [
            {"role": "system", "content": outcome.prompt},
            {"role": "user", "content": outcome.x0},
        ]
    tokenizer = vocabulary(models.SMOL_INSTRUCT).tokenizer
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert models.generates(models.load(models.SMOL_INSTRUCT), ids, outcome.y_ids)


def test_a_target_of_several_tokens_needs_every_one():
    outcome = reach(models.GPT2, "The capital of France is", " green tea", budget=40_000)
    assert len(outcome.y_ids) == 2
    assert models.generates(
        models.load(models.GPT2), outcome.prompt_ids + outcome.x0_ids, outcome.y_ids
    )


def test_reach_says_whether_the_witness_spells_the_target():
    plain, banned = (
        reach(models.GPT2, "The capital of France is", " land", prompt=rules, budget=40_000)
        for rules in ({"forbid_text": False}, {"forbid_text": True})
    )
    assert (plain.spells_target, banned.spells_target) == (True, False)
    assert "land" in plain.prompt.lower()
    assert "land" not in banned.prompt.lower()


def test_verify_finds_the_witnesses_that_miss_and_changes_nothing(cli, tmp_path):
    table = pl.read_csv(data("magic-words/gpt2-ground-truth.csv")).head(12)
    table[0, "best_prompt_ids"] = "[13]"
    table.write_csv(tmp_path / "table.csv")
    cli("import", tmp_path / "table.csv", "--out", tmp_path / "run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert "give --model" in cli("verify", tmp_path / "run").err
    assert cli("verify", tmp_path / "run", "--model", models.PYTHIA).code == 2
    checked = cli("verify", tmp_path / "run", "--model", models.GPT2, "--json")
    verdict = json.loads(checked.out)
    assert checked.code == 1
    assert [miss["row"] for miss in verdict["misses"]] == [0]
    assert verdict["curve"][-1]["epsilon"] == pytest.approx(1 / 12)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_two_replicas_reach_the_published_rows(tmp_path):
    table = data("magic-words/gpt2-ground-truth.csv")
    run = run_sweep(
        {"model": models.GPT2, "pairs": table, "limit": 20, "replicas": 2, "budget": 8000},
        tmp_path,
    )
    assert run.status()["reached"] >= 19
    models.assert_witnesses_hold(models.load(models.GPT2), run.results())


@pytest.mark.parametrize("name", [models.PYTHIA, models.SMOL, "falcon-7b", "falcon-40b"])
def test_each_family_of_models_sweeps(tmp_path, name):
    model = name if "/" in name else models.save_tiny(tmp_path / "model", name)
    job = {"model": model, "pairs": {"states": 4, "lengths": [5, 8]}, "replicas": 1}
    job["budget"] = 2000 if "/" in name else 10_000  # random weights are harder to steer
    with sweeping() as sweep:
        run = sweep(job, tmp_path / "run")
    assert run.status()["pending"] == run.status()["failed"] == 0
    models.assert_witnesses_hold(models.load(model), run.results())
