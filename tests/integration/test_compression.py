"""Prompts with no state, and what a model knows by heart."""

import gzip
import json
import re
from dataclasses import replace

import polars as pl
import pytest
import torch

from benchmarks.stand_in import StandIn
from sweeper import InputError, Job, reach
from sweeper.core.constraints import Pair
from sweeper.planning.estimate import estimate
from sweeper.planning.planner import make_plan
from sweeper.report.page import write_report
from sweeper.results.compression import read_controls
from sweeper.search.climb import climb
from sweeper.search.effort import Tries
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.ladders import shortest_witness
from tests.support import models
from tests.support.searches import IDS, RULES
from tests.support.sweeps import sweeping

ALONE = {"placement": "alone"}
FOR_TEXTS = FastLadder(len(IDS), 11, compresses=True, bank_budget=None)
TEXTS = ["Rain fell, and then it stopped.", '"Tea?" she said.', "=1+1 is two"]
ROWS = [{"y": text} for text in TEXTS]
FILES = {
    "lines.txt": "\n".join(TEXTS).encode(),
    "windows.txt": "".join(f"{text} \r\n\r\n" for text in TEXTS).encode("utf-16"),
    "headed.txt": "\n".join(["text", *TEXTS]).encode(),
    "columns.txt": pl.DataFrame(ROWS).with_columns(year=1).write_csv(separator="\t").encode(),
    "column.tsv": pl.DataFrame(ROWS).write_csv(separator="\t").encode(),
    "lines.txt.gz": gzip.compress("\n".join(TEXTS).encode()),
    "array.json": json.dumps(TEXTS, indent=2).encode(),
    "rows.json": json.dumps([{"text": text, "year": 1} for text in TEXTS]).encode(),
    "column.csv": pl.DataFrame(ROWS).write_csv().encode(),
    "with-states.csv": pl.DataFrame(ROWS).with_columns(x0=pl.lit("a")).write_csv().encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_texts_are_read_from_any_list(tiny, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    pairs = make_plan(Job(model=tiny, pairs=str(tmp_path / name), prompt=ALONE)).pairs({})
    assert pairs["x0_ids", "y"].rows() == [([], text) for text in TEXTS]
    assert pairs["state_id"].n_unique() == 3


def test_a_state_or_too_short_a_prompt_is_pointed_out(tiny, tmp_path, warnings):
    with pytest.raises(InputError, match="Give the texts"):
        make_plan(Job(model=tiny, prompt=ALONE))
    with pytest.raises(InputError, match="there is no state"):
        reach(tiny, "a", "b", prompt=ALONE)
    (file := tmp_path / "texts.txt").write_bytes(FILES["lines.txt"])
    make_plan(Job(model=tiny, pairs=str(file), prompt=ALONE, max_k=10))
    enough = int(re.search(r"max_k=(\d+)", warnings()[0])[1])
    make_plan(Job(model=tiny, pairs=str(file), prompt=ALONE, max_k=enough))
    assert not warnings()
    with pytest.raises(InputError, match="the text is too long"):
        make_plan(Job(model=tiny, pairs=str(file), prompt=ALONE, max_k=128))


@pytest.mark.parametrize(("tokens", "max_k"), [(3, 10), (12, 27), (40, 24)])
def test_the_default_max_k_follows_the_longest_text_as_far_as_positions_go(
    tiny, tmp_path, tokens, max_k
):
    texts = [{"y_ids": list(range(40, 40 + length))} for length in (2, tokens)]
    (file := tmp_path / "texts.json").write_text(json.dumps(texts))
    job = {"model": tiny, "pairs": file, "prompt": ALONE, "budget": 20_000, "controls": 0}
    with sweeping(StandIn(free=0, steering=0)) as sweep:
        run = sweep(job, tmp_path / "run")
    assert (run.manifest["identity"]["max_k"], run.curve()["k"].max()) == (max_k, max_k)
    assert run.attempts().filter(row=1)["k"].max() == max_k


def test_plan_counts_the_tries_of_a_long_target(tiny, tmp_path):
    (file := tmp_path / "texts.jsonl").write_text(json.dumps({"y_ids": list(range(1, 13))}))
    plan = make_plan(Job(model=tiny, pairs=str(file), prompt=ALONE, max_k=12, audit=0))
    text = control = 4 * 4750 * (11 + 10)
    assert estimate(plan)["model_tokens_at_most"] == text + control


def test_a_run_says_what_a_long_target_had_and_gives_several_no_ratio(tmp_path, cli):
    model = models.save_steerable(tmp_path / "model", [40, 41, 42, 43, 44, 45])
    rows = [{"y_any_ids": [list(range(60, 72)), [40]]}, {"y_ids": [40] * 5}]
    (file := tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with sweeping() as run:
        job = {"model": model, "pairs": file, "prompt": ALONE, "max_k": 3, "replicas": 1}
        finished = run(job, tmp_path / "out")
    several = finished.results().row(0, named=True)
    assert (several["said_ids"], several["compression"]) == ([40], None)
    assert read_controls(finished) is None
    assert "4,750 tries (T/3 times that" in cli("status", finished.location).out


def taught(folder, text):
    """A tiny model that says the text after any one token."""
    model, ids = models.tiny_model().requires_grad_(True), models.tiny_tokenizer().encode(text)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        batch = torch.cat([torch.randint(300, (8, 1)), torch.tensor([ids] * 8)], dim=1)
        model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    models.tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.thorough
def test_a_text_compresses_once_it_is_learnt_and_no_control_does(tiny, tmp_path, cli):
    (file := tmp_path / "texts.txt").write_bytes(FILES["lines.txt"])
    tuned = taught(tmp_path / "tuned", TEXTS[0])
    job = {
        "pairs": file,
        "prompt": ALONE,
        "max_k": 30,
        "budget": 5000,
        "controls": 2,
        "replicas": 1,
    }
    with sweeping() as run:
        before = run(job, tmp_path / "before", model=tiny)
        after = run(job, tmp_path / "after", model=tuned)
    learnt = after.results().row(0, named=True)
    assert (learnt["k"], learnt["compression"]) == (1, len(learnt["y_ids"]))
    assert learnt["base_loss"] is learnt["base_rank"] is None
    assert models.generates(models.load(tuned), learnt["input_ids"], learnt["y_ids"])
    assert (after.status()["untried"], after.status()["pairs"]) == ([], 3)
    controls = read_controls(after)
    assert (controls.height, controls["compression"].fill_null(0).max()) == (2, 0)
    assert set(controls["y_ids"].list.len()) <= set(after.pairs()["y_ids"].list.len())

    write_report([before, after], str(report := tmp_path / "report"))
    changes = pl.read_csv(report / "compression_by_text.csv")["change"].to_list()
    assert changes == [learnt["compression"], 0, 0]
    page = (report / "index.html").read_text()
    assert "the second alone compresses 1, and the first alone 0" in page
    assert "0 of 2 controls of random tokens compress" in page
    assert "1 of 3 texts compress" in cli("run", after.location).out
    assert json.loads(cli("verify", after.location, "--json").out)["held"] == 1
    export = tmp_path / "out.csv"
    assert cli("export", after.location, "--to", export).code == 0
    again = make_plan(Job(model=tuned, pairs=str(export), prompt=ALONE)).pairs({})
    assert again["pair_id"].equals(after.pairs()["pair_id"])

    flags = ("--model", tuned, "--set", "prompt.placement=alone", "--y", TEXTS[0], "--json")
    outcome = json.loads(cli("reach", *flags).out, parse_constant=pytest.fail)
    assert outcome["compression"] == learnt["compression"]


class NeedsRoom(StandIn):
    """Any prompt of 37 tokens or more is a witness."""

    def margin(self, problem, prompt):
        return 1.0 if len(prompt) >= 37 else -6.0


@pytest.mark.parametrize("target", [(5,), tuple(range(1, 31))])
def test_long_prompts_are_found_without_trying_every_length(target):
    ladder, pair = FastLadder(len(IDS), 128), Pair((), target)
    (attempts,) = climb(NeedsRoom(), RULES, ladder, {"ab": pair}, budget=100_000).values()
    assert len(shortest_witness(attempts).prompt) == 37
    assert len({attempt.k for attempt in attempts}) < 30


def test_the_default_budget_buys_a_longer_target_more_tries():
    ladder, tries = FastLadder(len(IDS), 3, Tries(1000, 100)), []
    for length in (2, 12):
        pairs = {"ab": Pair((), tuple(range(length)))}
        (attempts,) = climb(NeedsRoom(), RULES, ladder, pairs, budget=1000).values()
        tries.append(sum(attempt.model_tokens for attempt in attempts) / (length - 1 + 10))
    assert tries == pytest.approx([100, 400], rel=0.05)


@pytest.mark.parametrize(
    ("budget", "max_k", "tokens"),
    [(20_000, 11, 10_000), (20_000, 27, 10_000), (20_000, 40, 10_000), (2_000_000, 27, 40_000)],
)
def test_a_text_is_searched_just_short_of_its_length_however_hopeless(budget, max_k, tokens):
    ladder, pair = replace(FOR_TEXTS, max_k=max_k), Pair((), tuple(range(12)))
    (attempts,) = climb(NeedsRoom(), RULES, ladder, {"ab": pair}, budget=budget).values()
    deciding = sum(attempt.model_tokens for attempt in attempts if attempt.k == 11)
    assert 0.65 * tokens < deciding <= tokens
    assert sum(attempt.model_tokens for attempt in attempts) < 2 * tokens


class KnowsHowItStarts(StandIn):
    """It says its target after the rest of that and one more token, though one must be reworded."""

    def margin(self, problem, prompt):
        wanted = [*problem.target[2:5], 3, *problem.target[6:]]
        wrong = sum(a != b for a, b in zip(prompt[::-1][1:], wanted[::-1], strict=False))
        return 1.0 if len(prompt) > len(wanted) and not wrong else -0.2 * wrong - 0.2


def test_a_text_compresses_to_a_reworded_abridgement():
    ladder, pair = FOR_TEXTS, Pair((), tuple(range(100, 112)))
    (attempts,) = climb(KnowsHowItStarts(), RULES, ladder, {"ab": pair}, budget=40_000).values()
    assert shortest_witness(attempts).prompt[:-1] == (102, 103, 104, 3, *range(106, 112))
