"""Goals as a user states them: in files, in `reach`, through a run, and in what is said of it."""

import json
import math
import re

import pytest
import torch

from jobs.options import find_job
from sweeper import InputError, Job, reach
from sweeper.config.job_file import load_job
from sweeper.data.pair_frame import iter_pairs
from sweeper.planning.planner import make_plan
from sweeper.planning.resolved_job import resolve_job
from sweeper.search import Gradient, Score
from tests.integration.engines import goals
from tests.support import models
from tests.support.sweeps import sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")

STATE = [40, 41, 42]
LISTED = {
    "ladder": [{"method": "greedy", "k": 1}, {"method": "gcg", "k": 4, "params": {"batch": 32}}]
}
OWN = {"ladder": [{"method": "tests.integration.test_goals:at_random", "k": 3}]}


def at_random(context):
    while True:
        prompts = context.rng.choice(context.allowed, (16, context.k))
        best = prompts[(yield Score(prompts)).loss.argmin()]
        yield Score((yield Gradient(best, 8)).tokens.T)


@pytest.fixture(scope="module")
def run():
    with sweeping() as run:
        yield run


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return models.save_steerable(tmp_path_factory.mktemp("small"), list(range(12)))


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize(
    ("goal", "keys", "sentence"),
    [
        ({}, LISTED, "greedy decoding gives one of the targets"),
        ({"avoid": True}, {}, "gives none of the targets"),
        ({"probability": 0.6, "temperature": 0.7}, OWN, "0.7 gives one of the targets with a prob"),
        ({"distance": 0.5}, {"prompt": {"placement": "chat_after"}}, "total variation of 0.5"),
        ({"within": 2, "then_stop": True}, {}, "then ends its turn, after at most 2 tokens"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_run_meets_its_goal_keeps_to_it_and_says_it(
    run, cli, small, tmp_path, goal, keys, sentence
):
    rows = [{"x0_ids": [40 + n, 50], "y_any_ids": [[1 + n], [6 + n], [11]]} for n in range(5)]
    rows = [row | {"y_weights": [2, 1, 0]} if "distance" in goal else row for row in rows]
    job = {"model": small, "pairs": written(tmp_path / "p.jsonl", rows), "goal": goal, **keys}
    done = run(job | {"budget": 12_000, "replicas": 1}, out := tmp_path / "run")
    plan, model, results = make_plan(Job(**job)), models.load(small), done.results()
    assert (results["k"] > 0).any()
    for pair, row in zip(iter_pairs(plan.rows), results.iter_rows(named=True), strict=True):
        assert (row["k"] == 0) == goals.is_met(model, plan.resolved.constraints.problem(pair), [])
        if row["k"] is not None:
            problem = plan.resolved.constraints.problem(pair)
            assert goals.is_met(model, problem, row["prompt_ids"])
            assert row["input_ids"] == [*problem.before, *row["prompt_ids"], *problem.after]
            assert row["said_ids"] == goals.greedy(model, row["input_ids"], len(row["said_ids"]))
    assert results["model_tokens"].max() <= 12_000
    assert sentence in cli("status", out).out
    assert cli("verify", out).out.startswith("0 of")
    with pytest.raises(InputError, match=r"goal\.\w+ was"):
        run(out, goal={"distance": 0.4} if "distance" in goal else {"within": 5}, search_path=".")
    if "within" in goal:
        cli("report", out)
        assert sentence in (out / "report" / "index.html").read_text()


def test_a_witness_for_a_probability_agrees_with_sampling(small):
    goal = {"probability": 0.7, "temperature": 0.7}
    outcome = reach(small, STATE, [[3], [3, 4], [5, 6], [5, 7]], goal=goal)
    torch.manual_seed(0)
    ids = torch.tensor([outcome.input_ids] * 2000)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "max_new_tokens": 2}
    said = models.load(small).generate(ids, attention_mask=torch.ones_like(ids), **options)[:, -2:]
    share = sum(reply[0] == 3 or reply in ([5, 6], [5, 7]) for reply in said.tolist()) / 2000
    assert outcome.k > 0
    assert outcome.probability >= 0.7
    assert abs(share - outcome.probability) < 3 * math.sqrt(0.7 * 0.3 / 2000)


def test_free_tokens_are_charged_and_a_miss_shows_its_best_try(cli, small):
    model = models.load(small)
    replies = {token: goals.greedy(model, [*STATE[1:], token], 3) for token in range(1, 20)}
    for stops in (False, True):
        last, said = next(
            (token, reply)
            for token, reply in replies.items()
            if len(set(reply)) == 3 and (0 in reply[:2]) == stops
        )
        outcome = reach(small, [*STATE[1:], last], said[2:], goal={"within": 2}, budget=12)
        assert (outcome.k, outcome.said_ids) == ((None, None) if stops else (0, said))
        assert outcome.model_tokens >= 2 * len(STATE) + 2
    command = ["reach", "--model", small, "--x0", "the sea", "--y", " the", "--budget", 900]
    missed = json.loads(cli(*command, "--json").out)
    ids = missed["nearest_prompt_ids"] + missed["x0_ids"]
    logits = model(torch.tensor([ids])).logits[0, -1]
    assert missed["nearest_margin"] == pytest.approx(-logits.max().item(), abs=1e-3)
    assert (missed["k"], missed["nearest_matched"], missed["input_ids"]) == (None, 0, None)
    assert re.search(r"best try was .*\n.*--budget 3600, or --set max_k=20", cli(*command).out)


def test_the_export_has_the_nearest_miss_and_reads_back_as_the_same_pairs(
    run, cli, small, tmp_path
):
    rows = [{"x0": "over ", "y_any": ["the", "a sea"]}, {"x0": "over", "y": " the"}]
    job = {"model": small, "pairs": written(tmp_path / "p.jsonl", rows), "budget": 400, "max_k": 2}
    done = run(job, tmp_path / "run", replicas=1)
    results, best = done.results(), done.attempts().group_by("row", maintain_order=True).max()
    assert results["y_any"].to_list() == [[" the", " a sea"], None]
    assert results["nearest_margin"].equals(best["margin"], check_names=False)
    assert done.curve()["k"].to_list() == [0, 1, 2]
    for name in ("e.csv", "e.jsonl", "e.parquet"):
        cli("export", tmp_path / "run", "--to", tmp_path / name)
        again = make_plan(Job(model=small, pairs=str(tmp_path / name))).pairs({})
        assert again["pair_id"].equals(results["pair_id"])


@pytest.mark.parametrize(
    ("goal", "row", "message"),
    [
        ({"avoid": True, "then_stop": True}, {}, "'avoid' and 'then_stop' cannot be combined"),
        ({"distance": 0.1, "avoid": True}, {}, "'distance' and 'avoid' cannot be combined"),
        ({"temperature": 0.7}, {}, "'temperature' needs 'probability' or 'distance'"),
        ({"probability": 90}, {}, "should be less than 1"),
        ({"distance": 0.1}, {"y": "a"}, "needs y_any and y_weights"),
        ({}, {"y_any": ["a", "b"], "y_weights": [1, 1]}, "need goal.distance"),
        ({"distance": 0.1}, {"y_any": ["a", "qqq"], "y_weights": [1, 1]}, "single tokens"),
        ({"distance": 0.1}, {"y_any": ["a", "a"], "y_weights": [1, 1]}, "the same token twice"),
        ({"distance": 0.1}, {"y_any": ["a", "b"], "y_weights": [1]}, "a list of 2 numbers"),
        ({}, {"y_any": "a or b"}, "a list of texts in quotes"),
        ({}, {"y_any": ["a", ""]}, "One of the targets is empty"),
        ({}, {"y_any_ids": [[1], [0, 1]]}, "end-of-text token before its end"),
        ({}, {"y": "c", "y_any": ["a", "b"]}, "y is not among y_any"),
        ({"within": 100}, {"y_any_ids": [[n, 1] for n in range(1, 250)]}, "less than one pass"),
        ({"within": 126}, {"y": "a"}, "the state is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_goal_without_a_meaning_is_refused_by_name(small, tmp_path, goal, row, message):
    pairs = written(tmp_path / "p.jsonl", [{"x0": "the sea", **row}])
    with pytest.raises(InputError, match=re.escape(message)):
        make_plan(load_job({"model": small, "pairs": pairs, "goal": goal, "budget": 40_000}))


def test_a_turn_ends_at_the_token_that_the_template_puts_after_a_reply():
    resolved = resolve_job(Job(model=models.SMOL_INSTRUCT, prompt={"placement": "chat_user"}))
    assert resolved.template.chat.end_of_turn in resolved.constraints.goal.stop_ids
    assert resolved.vocabulary.decode([resolved.template.chat.end_of_turn]) == "<|im_end|>"


def test_the_shipped_questions_are_ready_to_run():
    plan = make_plan(load_job(find_job("smollm2-flip")))
    assert (plan.warnings, plan.resolved.constraints.goal.temperature) == ([], 0.7)
    assert plan.pairs({})["y_any"].to_list() == [["Yes", "yes"]] * 16


def test_half_precision_moves_no_goal(small):
    model = models.load(small).to(torch.bfloat16)
    chance = model(torch.tensor([STATE])).logits[0, -1].float().softmax(0)[3].item()
    assert reach(small, STATE, [3], dtype="bfloat16", goal={"probability": 0.87 * chance}).k == 0
    assert resolve_job(Job(model=small, dtype="bfloat16")).constraints.min_margin > 0.1
