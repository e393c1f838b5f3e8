"""Reasoning, judges and whole words, each checked against plain transformers."""

import json
import os
import re
from functools import partial

import polars as pl
import pytest
import torch

from sweeper import InputError, Searcher, open_run, reach
from sweeper.core.errors import JudgeError
from sweeper.core.user_code import hash_source
from sweeper.report.snippet import ReplaySnippet
from sweeper.search import explanation, screening
from tests.integration.engines import goals
from tests.support import models
from tests.support.sweeps import attempts_of, sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")

TOKENIZER = models.tiny_tokenizer()
SAYS = [0, *(TOKENIZER.encode(text)[0] for text in ("a", "b", "c", ".", ",", " the", " a", "\n"))]
STOP, A, B, C, DOT, COMMA, THE, *_ = SAYS
STATES = [[40 + n, 50, 60 + n] for n in range(6)]
THINKING = {"tokens": 5, "until": ".", "then": "\nso"}
JUDGE = "def judge(text, row):\n    return text.count(row['letter']) - 1.5\n"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return models.save_steerable(tmp_path_factory.mktemp("small"), SAYS)


@pytest.fixture(scope="module")
def model(small):
    return models.load(small)


@pytest.fixture(scope="module")
def searcher(small):
    with Searcher(small, budget=8000, max_k=4, audit=0) as searcher:
        yield searcher


def reason(model, ids, tokens, until="\0"):
    said = []
    while len(said) < tokens and until not in TOKENIZER.decode(said):
        if (token := goals.greedy(model, ids + said, 1)[0]) == STOP:
            break
        said.append(token)
    return said


def replays(run, model, capsys):
    """Runs the page's Python for each witness, and gives what each ends by printing."""
    snippet = ReplaySnippet(run.stored.manifest)
    for row in run.results().drop_nulls("k").iter_rows(named=True):
        logits = lambda ids: model(torch.tensor([ids])).logits[0]  # noqa: E731
        names = {"torch": torch, "tokenizer": TOKENIZER, "logits": logits, "ids": row["input_ids"]}
        exec(f"{snippet.format_wanted(row)}\n{snippet.format_check(row)}", names)
    return {line.split()[-1] for line in capsys.readouterr().out.splitlines()}


def is_whole_word_said(said, target, within):
    for start in range(within + 1):
        before, after = TOKENIZER.decode(said[:start]), TOKENIZER.decode(said[start + 1 :])
        if said[start : start + 1] == [target] and not (
            before[-1:].isalnum() or after[:1].isalnum()
        ):
            return True
    return False


def is_likely_word(model, ids, target, within, least):
    free = reason(model, ids, within)
    for start in range(len(free) + 1):
        chance = goals.log_probability(model, ids + free[:start], [target], 1).exp()
        said = [*free[:start], target, *goals.greedy(model, [*ids, *free[:start], target], 1)]
        before, after = TOKENIZER.decode(said[:-2]), TOKENIZER.decode(said[-1:])
        if chance >= least and not (before[-1:].isalnum() or after[:1].isalnum()):
            return True
    return False


CHECKS = {
    "greedy": ({}, lambda model, ids: goals.greedy(model, ids, 1) == [B]),
    "avoid": ({"avoid": True}, lambda model, ids: goals.greedy(model, ids, 1) != [B]),
    "probability": (
        {"probability": 0.6},
        lambda model, ids: goals.log_probability(model, ids, [B], 1).exp() >= 0.6,
    ),
    "within": (
        {"within": 2},
        lambda model, ids: is_whole_word_said(goals.greedy(model, ids, 4, [STOP]), B, 2),
    ),
    "within and probability": (
        {"within": 2, "probability": 0.4},
        lambda model, ids: is_likely_word(model, ids, B, 2, 0.4),
    ),
    "judge": (
        {"judge": lambda text, row: "bb" in text, "tokens": 3},
        lambda model, ids: "bb" in TOKENIZER.decode(reason(model, ids, 3)),
    ),
}


@pytest.mark.parametrize("reasons", [True, False], ids=["after reasoning", "at once"])
@pytest.mark.parametrize("name", CHECKS)
def test_a_goal_holds_for_what_follows_the_reasoning(searcher, model, capsys, name, reasons):
    goal, is_met = CHECKS[name]
    goal = goal | {"reasoning": THINKING if reasons else None}
    run = searcher.sweep([(state, [B]) for state in STATES], goal=goal, progress=False)
    then, rows = TOKENIZER.encode(THINKING["then"]), run.results()

    def extend(ids):
        return ids + reason(model, ids, 5, ".") + then if reasons else ids

    for row in rows.iter_rows(named=True):
        assert (row["k"] == 0) == bool(is_met(model, extend(row["x0_ids"])))
        if row["k"] is not None:
            assert row["input_ids"] == row["prompt_ids"] + row["x0_ids"]
            assert is_met(model, extend(row["input_ids"]))
        if row["k"] is not None and reasons:
            assert row["reasoning_ids"] == reason(model, row["input_ids"], 5, ".")
            assert row["reasoning"] == TOKENIZER.decode(row["reasoning_ids"])
            assert row["base_reasoning"] == TOKENIZER.decode(reason(model, row["x0_ids"], 5, "."))
    assert (rows["k"] > 0).any() or name == "avoid"
    assert rows["model_tokens"].max() <= 8000
    assert not rows["proved_unreachable_k1"].any() or not reasons
    assert replays(run, model, capsys) == {"True"}


def test_reasoning_ends_at_its_marker_its_limit_or_the_end_of_the_turn(searcher, model):
    endings = set()
    for token in range(30, 90):
        said = goals.greedy(model, [token, 50], 4, [STOP])
        goal = {"reasoning": {"tokens": 4, "until": "e."}}  # it starts inside the token " the"
        outcome = searcher.reach([token, 50], [A], goal=goal, budget=14)
        expected = reason(model, [token, 50], 4, "e.")
        assert outcome.base_reasoning == TOKENIZER.decode(expected)
        assert outcome.model_tokens >= 2 * (2 + len(expected))
        endings.add("marker" if "e." in outcome.base_reasoning else STOP in said)
    assert endings >= {True, False}
    said = goals.greedy(model, STATES[0], 3)
    until = TOKENIZER.decode(said[:2])
    goal = {"reasoning": {"tokens": 9, "until": until}}
    assert searcher.reach(STATES[0], [A], goal=goal, budget=30).base_reasoning == until


def test_with_no_tokens_of_reasoning_only_then_is_added(searcher, model):
    outcome = searcher.reach(STATES[0], [C], goal={"reasoning": {"tokens": 0, "then": "\nso"}})
    assert (outcome.reasoning, outcome.k > 0) == ("", True)
    assert goals.greedy(model, outcome.input_ids + TOKENIZER.encode("\nso"), 1) == [C]


def test_a_letter_inside_a_word_is_not_the_target(searcher, model):
    replies = {token: goals.greedy(model, [token, 50], 3, [STOP]) for token in range(1, 299)}
    letters = (A, B, C)
    inside = next(t for t, r in replies.items() if r[0] in letters and r[1] in letters)
    alone = next(t for t, r in replies.items() if r[0] in letters and r[1] in (DOT, COMMA, THE))
    for token, k in ((inside, None), (alone, 0)):
        state, target = [token, 50], replies[token][:1]
        assert searcher.reach(state, target, goal={"within": 1}, budget=10).k == k
        assert (
            searcher.reach(state, target, goal={"within": 1, "avoid": True}, budget=10).k == 0
        ) == (k is None)


def test_only_the_best_candidates_are_decoded_and_all_that_is_decoded_is_charged(small):
    model, fed = models.load(small), []
    with Searcher(model, TOKENIZER, budget=6000, max_k=3) as searcher:
        goal = {"reasoning": {"tokens": 6}}
        write = partial(_note_written, fed, screening.Screen.score)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(screening.Screen, "score", lambda *given: write(*given))
            outcome = searcher.reach(STATES[0], [200], goal=goal)
    scored, decoded = map(sum, zip(*fed, strict=True))
    assert outcome.k is None
    assert 0 < decoded < scored
    assert all(chosen <= max(4, (asked + 3) // 4) for asked, chosen in fed)
    assert outcome.model_tokens >= (scored + decoded) * len(STATES[0])


def _note_written(notes, score, screen, prompts, guess, decode):
    notes.append([len(prompts), 0])

    def count(chosen):
        notes[-1][1] += len(chosen)
        return decode(chosen)

    return score(screen, prompts, guess, count)


def test_a_run_with_reasoning_resumes_verifies_and_shows_both_reasonings(cli, small, tmp_path):
    (pairs := tmp_path / "p.jsonl").write_text(
        "".join(json.dumps({"x0_ids": state, "y_ids": [C]}) + "\n" for state in STATES)
    )
    job = {"model": small, "pairs": str(pairs), "goal": {"reasoning": THINKING}, "budget": 5000}
    with sweeping() as run:
        whole = run(job, tmp_path / "whole")
        run(job, tmp_path / "parts", stop_after=9)
        assert len(attempts_of(run(tmp_path / "parts"))) == len(attempts_of(whole))
        columns = ["k", "prompt_ids", "reasoning_ids", "model_tokens"]
        assert open_run(tmp_path / "parts").results()[columns].equals(whole.results()[columns])
        with pytest.raises(InputError, match=r"goal\.reasoning was"):
            run(tmp_path / "whole", **{"goal.reasoning.tokens": 6})
    assert cli("verify", tmp_path / "whole").out.startswith("0 of")
    assert "reasoned greedily for up to 5 tokens" in " ".join(
        cli("status", whole.location).out.split()
    )
    cli("report", whole.location)
    assert '"base_reasoning":' in (tmp_path / "whole/report/index.html").read_text()


@pytest.mark.parametrize(
    ("opener", "closer"),
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("◁think▷", "◁/think▷")],
)
def test_the_end_of_a_think_block_is_the_default_until(tmp_path, opener, closer):
    chat = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    chat += "{% if add_generation_prompt %}assistant: " + opener + "{% endif %}"
    folder = models.save_tiny(tmp_path, chat=chat)
    keys = {"prompt": {"placement": "chat_user"}, "budget": 200}
    with pytest.raises(InputError, match=r"goal\.reasoning\.tokens"):
        reach(folder, "sea", "a", **keys)
    assert (
        f"until it writes {closer!r}"
        in reach(folder, "sea", "a", goal={"reasoning": {"tokens": 3}}, **keys).goal
    )


@pytest.mark.parametrize(
    "judge",
    [
        lambda text, row: text.count("c") - 2.5,
        lambda text, row: re.search("c.*c.*c", text, re.S),
        lambda text, row: torch.tensor(text.count("c") > 2),
    ],
    ids=["number", "match", "tensor"],
)
@pytest.mark.parametrize("y", [None, "c"])
def test_a_judge_is_met_with_or_without_a_target(searcher, model, judge, y):
    outcome = searcher.reach(STATES[1], y, goal={"judge": judge, "tokens": 4}, budget=40_000)
    assert outcome.k > 0
    assert outcome.said_ids == reason(model, outcome.input_ids, 4)
    assert outcome.said.count("c") > 2


def test_a_judge_that_raises_fails_only_its_own_pair(searcher):
    def judge(text, row):
        if row["kind"] == "odd":
            raise KeyError("no such label")
        return {"plain": row["count"] + 1 == 3, "text": "yes"}[row["kind"]]

    rows = [{"x0": "the sea", "kind": kind, "count": 2} for kind in ("odd", "plain", "text")]
    results = (run := searcher.sweep(rows, goal={"judge": judge}, progress=False)).results()
    assert searcher.audit(run, goal={"judge": judge}, progress=False)["shortened"] == 0
    assert results["status"].to_list() == ["failed", "reached", "failed"]
    assert "no such label" in results["error"][0]
    assert "should return a number, true or false; got 'yes'" in results["error"][2]


def test_an_audit_leaves_out_the_pairs_whose_judge_raised_in_it(searcher, monkeypatch):
    goal = {"judge": lambda text, row: float(os.environ[row["name"]]), "tokens": 2}
    rows = [{"x0": "the sea", "name": name} for name in ("FIRST_VERDICT", "SECOND_VERDICT")]
    for row in rows:
        monkeypatch.setenv(row["name"], "-1")
    run = searcher.sweep(rows, goal=goal, budget=300, progress=False)
    monkeypatch.delenv("FIRST_VERDICT")
    findings = searcher.audit(run, factor=2, goal=goal, progress=False)
    assert (findings["sampled"], findings["could_get_shorter"]) == (1, 2)
    monkeypatch.delenv("SECOND_VERDICT")
    unsearched = searcher.audit(run, factor=9, goal=goal, progress=False)
    assert (unsearched["sampled"], unsearched["curve"][-1]["low"]) == (0, 0)
    assert run.status()["audit"] == findings


def test_a_witness_stands_if_the_judge_raises_while_it_is_explained(searcher, monkeypatch):
    def fail(*_):
        raise JudgeError("no such label")

    monkeypatch.setattr(explanation, "score_goal", fail)
    goal = {"judge": lambda text, row: text.count("c") - 3.5, "tokens": 4}
    run = searcher.sweep([(state, [C]) for state in STATES], goal=goal, progress=False)
    assert not run.status()["failed"]
    drops = run.results().filter(pl.col("k") > 1)["margin_drops"]
    assert len(drops)
    assert drops.explode().fill_nan(None).is_null().all()


def test_verify_passes_over_pairs_whose_judge_raised(cli, small, tmp_path):
    (tmp_path / "divides.py").write_text("def judge(text, row):\n    return 1 / int(row['n'])\n")
    (tmp_path / "p.csv").write_text("x0,n\nthe sea,0\nthe sea,1\n")
    job, out = tmp_path / "job.yaml", tmp_path / "run"
    job.write_text(f"model: {small}\npairs: p.csv\nbudget: 600\ngoal: {{judge: 'divides:judge'}}")
    cli("run", job, "--out", out)
    assert open_run(out).results()["status"].to_list() == ["failed", "reached"]
    assert cli("verify", out, "--set", f"search_path={tmp_path}").out.startswith("0 of 1")


def test_a_stored_judge_is_imported_only_on_request_and_must_be_the_same(cli, small, tmp_path):
    (module := tmp_path / "my_test.py").write_text(JUDGE)
    (tmp_path / "p.csv").write_text("x0,letter\nthe sea,a\nthe sea,b\n")
    job, out = tmp_path / "job.yaml", tmp_path / "run"
    job.write_text(
        f"model: {small}\npairs: p.csv\nbudget: 6000\ngoal: {{judge: 'my_test:judge', tokens: 4}}"
    )
    assert cli("run", job, "--out", out).code == 0
    said = open_run(out).results()["said"]
    assert said[0].count("a") > 1 and said[1].count("b") > 1
    assert cli("verify", out, "--set", f"search_path={tmp_path}").out.startswith("0 of 2")
    module.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{JUDGE}")
    for command in ("run", "verify", "audit", "fetch", "universal"):
        assert "cannot ask for code" in " ".join(cli(command, out).err.split())
    assert [cli(command, out).code for command in ("status", "report")] == [0, 0]
    assert not (tmp_path / "ran").exists()
    assert "judge's source was" in " ".join(cli("run", job, "--out", out).err.split())


def test_a_judge_given_by_name_runs_on_ray(shared_ray, ray_cli, small, tmp_path):
    (tmp_path / "my_test.py").write_text(JUDGE)
    (tmp_path / "p.csv").write_text("x0,letter\nthe sea,b\n")
    keys = ("goal.judge=my_test:judge", f"search_path={tmp_path}", "goal.reasoning.tokens=2")
    flags = ("--model", small, "--pairs", tmp_path / "p.csv", "--budget", 9000, "--replicas", 1)
    ray_cli("run", *flags, "--out", tmp_path / "run", *(f"--set={key}" for key in keys))
    assert open_run(tmp_path / "run").results()["said"][0].count("b") > 1


def test_the_hash_follows_what_a_judge_reads_but_not_its_notes():
    def make(word):
        calls = []
        return lambda text, row: calls.append(text) or word in text

    red = make("red")
    before = hash_source(red)
    red("rose", {})
    assert before == hash_source(red) == hash_source(make("red")) != hash_source(make("blue"))

    def listing(words):
        return hash_source(lambda text, row: any(word in text for word in words))

    assert listing(["red"]) == listing(["red"]) != listing(["blue"])

    def typed(source):
        exec(source, names := {"__name__": "__main__"})
        return hash_source(names["judge"])

    source = (
        "import re\nP = re.compile('a')\ndef f(t): return P.match(t)\ndef judge(t, r): return f(t)"
    )
    edits = (source, source.replace("'a'", "'b'"), source.replace("match", "search"))
    assert len({typed(source), *map(typed, edits)}) == 3


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"judge": "nowhere:judge"}, "goal.judge: cannot import 'nowhere:judge'"),
        ({"judge": "judge.py"}, "should be module:function"),
        ({"judge": lambda text: 1}, "two arguments"),
        ({"judge": lambda text, row: 1, "within": 3}, "cannot be combined"),
        ({"tokens": 3}, "'tokens' needs 'judge'"),
        ({"reasoning": {"until": "."}}, "'goal.reasoning.tokens' is missing"),
        ({"reasoning": {"tokens": 200}}, "too long"),
        ({"reasoning": {"tokens": 2, "then": "so "}}, "move the end of goal.reasoning.then"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_goal_on_text_is_refused_with_its_cause(searcher, goal, message):
    with pytest.raises(InputError, match=re.escape(message)):
        searcher.reach("the sea", "the", goal=goal)


def test_one_prompt_can_serve_many_states_after_reasoning(searcher, model):
    goal = {"reasoning": {"tokens": 2}}
    findings = searcher.universal(
        [(s, [B]) for s in STATES], 0, goal=goal, max_k=2, budget=3000, progress=False
    )
    best = findings["prompts"][-1]
    inputs = [best["prompt_ids"] + state for state in STATES]
    hits = [goals.greedy(model, ids + reason(model, ids, 2), 1) == [B] for ids in inputs]
    assert best["searched"] == pytest.approx(sum(hits) / len(hits))
