"""What is said before any weights are loaded, and of lengths that were never tried."""

import re
import shutil
from dataclasses import replace
from functools import cache

import pytest

from sweeper import InputError, Job
from sweeper.config.job import Pairs
from sweeper.planning.planner import make_plan, plan_from_source, plan_of_one
from sweeper.planning.resolved_job import resolve_job
from sweeper.results.export import write_table
from tests.support import chats, models
from tests.support.helpers import data


@cache
def resolved_for(model=models.GPT2, **prompt):
    return resolve_job(Job(model=model, prompt=prompt))


def advice_on(tmp_path, content, name="p.csv", resolved=None):
    (tmp_path / name).write_text(content)
    resolved = resolved or resolved_for()
    job = resolved.job.model_copy(update={"pairs": Pairs(file=str(tmp_path / name))})
    return plan_from_source(replace(resolved, job=job)).warnings


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x0,y\nWho wrote it?,Dante\nWhere is it?,In Rome\n", "100% of the targets look mistok"),
        ("x0,y,note,,Score\nThe sky is, blue,a,,1\n", "come back in the export: note, Score."),
        ("a,b,x0,y\n1,2,1+2=,3\n", "come back in the export: a, b."),
        ("x0,y\nSo, it\n464 3139 286, is\n", "In row 2, x0 looks like token ids"),
        ("x0_ids,y\n[464; 220],sky\n", "the input ends in a space"),
        ("x0,y\nThe sky is, blue\nIt,'s\nThe end,.\n(,so\n日本,語\n", None),
        ("x0,y\nThe Hobbit,Book\na, b\nc, d\ne, f\ng, h\n", None),
        ("x0,y,x0_ids,y_ids\n'=,sky,[28],[15688]\n", None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_each_doubt_is_said_once(tmp_path, content, expected):
    advice = advice_on(tmp_path, content)
    assert len(advice) == (expected is not None)
    assert expected is None or expected in advice[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "p.csv",
            "x0,y,y_ids\nA, green,4077\nB, Paris,4077\nC, Rome,4077\nD,,5\nE,,6\n",
            "rows 2, 3.",
        ),
        ("p.csv", "x0,x0_ids,y\nThe sea,[464; 6766], is\n", "x0 is not the text of x0_ids"),
        (
            "p.jsonl",
            '{"x0": "A", "y_any": [" red", " tan"], "y_any_ids": [[2266], [4077]]}',
            "y_any is not",
        ),
        (
            "p.jsonl",
            '{"x0": "A", "y_any": [" red", " tan"], "y_any_ids": [[2266]]}',
            "y_any is not",
        ),
        ("p.csv", "x0,y\nSo, it\n'=1+1, is\n", "in row 2, text starts with an apostrophe"),
        ("p.csv", "x0,y\nSo,' -\n", "in row 1, text starts with an apostrophe"),
        ("p.csv", "question,answer_choices,answer\nWet?,a,0\nDry?,b,none\n", "is multiple choice"),
        ("p.csv", "question,opa,opb,answer\nWet?,sea,sand,1\n", "is multiple choice"),
        ("p.jsonl", '{"question": "Wet?", "answer": 0}', "text in quotes"),
    ],
    ids=lambda value: value[:24],
)
def test_a_row_that_could_mean_two_pairs_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        advice_on(tmp_path, content, name)


@pytest.mark.thorough
def test_every_token_reads_back_from_a_csv_export(tmp_path):
    every_token = {"states": 1, "lengths": [2], "targets": "uniform", "per_state": 50257}
    pairs = make_plan(Job(pairs=every_token)).pairs({})["x0", "y", "x0_ids", "y_ids"]
    write_table(pairs, file := str(tmp_path / "p.csv"))
    assert make_plan(Job(pairs=file)).rows["y_ids"].equals(pairs["y_ids"])


def test_every_row_of_the_authors_table_agrees_with_its_ids():
    assert make_plan(Job(pairs=str(data("magic-words/gpt2-ground-truth.csv")))).pair_count == 4000


def test_a_long_state_is_warned_of_only_under_a_budget_in_tokens(tmp_path):
    (tmp_path / "p.csv").write_text(f"x0,y\nA, b\n{'so ' * 500}on, and\n")
    by_default, capped = (
        make_plan(Job(pairs=str(tmp_path / "p.csv"), budget=budget)).warnings
        for budget in (None, 40_000)
    )
    assert not by_default
    assert "For 1 of 2 pairs, the budget of 40,000" in capped[0]


def test_a_target_must_start_as_the_templates_replies_do(tmp_path):
    smol = resolved_for(models.SMOL_INSTRUCT, placement="chat_user")
    spaced = resolved_for(models.save_tiny(tmp_path, chat=chats.NO_SYSTEM), placement="chat_user")
    for resolved, why in ((smol, "replies start with no space"), (spaced, "puts a space in front")):
        assert not plan_of_one(resolved, "Why?", "the").warnings
        (line,) = plan_of_one(resolved, "Why?", " the").warnings
        assert why in line
    assert spaced.vocabulary.decode(plan_of_one(spaced, "Why?", "the").first_pair.target) == " the"


def test_plan_gives_the_advice_and_keeps_escape_codes_in_names_as_text(cli, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "red\x1b[31m")
    (tmp_path / "p.csv").write_text("x0,y,blue\x1b[34m\nthe, sea,1\n")
    done = cli("plan", "--model", model, "--pairs", tmp_path / "p.csv")
    assert (done.code, done.err.count("export: blue\\x1b[34m")) == (0, 1)
    assert "red\\x1b[31m" in done.out
    assert "\x1b" not in done.out + done.err
