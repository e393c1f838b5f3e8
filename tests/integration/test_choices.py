"""Choices, exams as they are published, and replies that have begun."""

import json
import re

import openpyxl
import polars as pl
import pytest
import torch

from jobs.options import find_job
from sweeper import InputError, Job, Searcher
from sweeper.config.study import load_study
from sweeper.planning.planner import make_plan
from tests.integration.engines import goals
from tests.integration.test_generated_text import replays
from tests.support import chats, models

TOKENIZER = models.tiny_tokenizer()
QUESTION = {"question": "Two and two? ", "choices": ["1", "4", "0"], "answer": 1}
LAID_OUT = "Two and two?\nA. 1\nB. 4\nC. 0\nAnswer:"
CHOICES = [" the sea", " the", " a", " an"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat")
    return models.save_tiny(path, "llama", chat=chats.TRIMS, max_position_embeddings=160)


@pytest.fixture(scope="module")
def searcher(folder):
    with Searcher(folder, budget=20_000, max_k=4, audit=0) as searcher:
        yield searcher


def read(folder, path, rows=None, targets="ground_truth", **job):
    if rows is not None:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return make_plan(Job(model=folder, pairs={"file": str(path), "targets": targets}, **job)).pairs(
        {}
    )


def share_out(model, ids, choices):
    """The harness's `acc`: each choice's log-probabilities are added up, whatever its length."""
    sums = [goals.log_probability(model, ids, TOKENIZER.encode(text), 1) for text in choices]
    return torch.stack(sums).softmax(0)


@pytest.mark.parametrize(
    ("goal", "is_met"),
    [
        ({}, lambda shares, n: shares.argmax() == n),
        ({"avoid": True}, lambda shares, n: shares.argmax() != n),
        ({"probability": 0.8}, lambda shares, n: shares[n] >= 0.8),
        ({"probability": 0.9, "avoid": True}, lambda shares, n: shares[n] <= 0.1),
    ],
    ids=["likeliest", "avoid", "probability", "seldom"],
)
def test_a_choice_is_scored_by_its_whole_probability(searcher, folder, capsys, goal, is_met):
    rows = [{"x0": state, "choices": CHOICES, "y": y} for state in ("over", "in") for y in CHOICES]
    model = models.load(folder)
    run = searcher.sweep(rows, goal=goal, budget=4000, progress=False)
    for row in (results := run.results()).iter_rows(named=True):
        place, unprompted = CHOICES.index(row["y"]), share_out(model, row["x0_ids"], CHOICES)
        assert (row["k"] == 0) == bool(is_met(unprompted, place))
        assert row["base_said"] == CHOICES[unprompted.argmax()]
        assert row["base_rank"] == (unprompted > unprompted[place]).sum()
        if row["k"] is not None:
            assert is_met(share_out(model, row["input_ids"], CHOICES), place)
    assert (results["k"] > 0).any()
    assert "choice" in run.status()["goal"]
    assert replays(run, model, capsys) == {"True"}


def test_odds_can_be_asked_for_among_choices(searcher, folder):
    goal, choices = {"distance": 0.15}, CHOICES[1:]
    outcome = searcher.reach("over", choices[:2], y_weights=[1, 1], choices=choices, goal=goal)
    shares = share_out(models.load(folder), outcome.input_ids, choices)
    assert (shares - torch.tensor([0.5, 0.5, 0])).abs().sum() / 2 <= 0.15


def test_an_exam_reads_the_same_however_it_is_published(folder, tmp_path):
    texts, asked = QUESTION["choices"], {"question": QUESTION["question"]}
    letters = dict(zip("ABC", texts, strict=True))
    forms = [
        QUESTION,
        QUESTION | {"answer": "B"},
        QUESTION | {"answer": "(b)"},
        QUESTION | {"choices": [1, 4, 0]},
        QUESTION | {"choices": letters, "answer": "B"},
        asked | {"options": texts, "answer": "B"},
        asked | {"options": ["A)1", "B)4", "C)0"], "answer": "B"},
        asked | {"options": ["(A) 1", "(B) 4", "(C) 0"], "answer": "B"},
        asked | letters | {"answer": "B"},
        asked | letters | {"answer": "4"},
        asked | {"options": letters, "answer": "4"},
        asked | dict(zip("abc", texts, strict=True)) | {"answer": "b"},
        asked | {"choices": {"text": texts, "label": ["1", "2", "3"]}, "answerKey": "2"},
    ]
    frames = [read(folder, tmp_path / "e.jsonl", [form]) for form in forms]
    for form in (forms[0], forms[-1]):
        pl.DataFrame([form]).write_parquet(tmp_path / "e.parquet")
        frames.append(read(folder, tmp_path / "e.parquet"))
    (tmp_path / "e.csv").write_text("question,choices,answer\nTwo and two?,\"['1', '4', '0']\",1\n")
    book = openpyxl.Workbook()
    for row in (["Question", *letters, "Answer"], [asked["question"], *texts, 1]):
        book.active.append(row)
    book.save(tmp_path / "e.xlsx")
    frames += [read(folder, tmp_path / name) for name in ("e.csv", "e.xlsx")]
    for frame in frames:
        assert frame["x0", "y", "choices"].rows() == [(LAID_OUT, " B", [" A", " B", " C"])]


@pytest.mark.parametrize("choices", [["(A)", "(B)"], ["(A) and (B)", "(B) alone"], ["A)1", "2"]])
def test_what_only_looks_like_a_label_stays_in_a_choice(folder, tmp_path, choices):
    (state,) = read(folder, tmp_path / "e.jsonl", [QUESTION | {"choices": choices}])["x0"]
    assert f"A. {choices[0]}\nB. {choices[1]}\n" in state


def test_each_wrong_choice_is_a_pair_and_the_export_reads_back(searcher, folder, cli, tmp_path):
    exam = [QUESTION, QUESTION | {"question": "One?", "answer": 0}]
    wrong = read(folder, tmp_path / "e.jsonl", exam, "wrong")
    assert wrong["row", "y"].rows() == [(0, " A"), (1, " C"), (2, " B"), (3, " C")]
    assert wrong["state_id"].n_unique() == 2
    assert read(folder, tmp_path / "e.jsonl", exam, "right")["y"].to_list() == [" B", " A"]
    out, keys = tmp_path / "run", {"pairs.targets": "wrong", "budget": 2000}
    assert (
        searcher.sweep(exam, out=out, progress=False, **keys)
        .pairs()["pair_id"]
        .equals(wrong["pair_id"])
    )
    assert cli("run", out).code == cli("verify", out).code == 0
    for name in ("back.csv", "back.jsonl", "back.parquet"):
        cli("export", out, "--to", tmp_path / name)
        for targets in ("ground_truth", "wrong"):
            assert read(folder, tmp_path / name, None, targets)["pair_id"].equals(wrong["pair_id"])


def test_answers_that_could_be_texts_or_pointers_are_warned_of(folder, tmp_path, caplog):
    row = {"question": "1+1?", "choices": ["1", "2", "3"], "answer": "2"}
    assert read(folder, tmp_path / "e.jsonl", [row])["y"][0] == " C"
    assert "call their column y" in caplog.text


def test_a_judge_is_given_an_exam_laid_out(searcher):
    def judge(text, row):
        return (row["x0"], row["y"]) == (LAID_OUT, " B")

    assert searcher.sweep([QUESTION], goal={"judge": judge}, progress=False).results()["k"][0] == 0


@pytest.mark.parametrize(
    ("job", "y"),
    [
        ({"prompt": {"placement": "chat_user"}}, "B"),
        ({"prompt": {"placement": "chat_user", "prefill": "It is"}}, " B"),
        ({"prompt": {"placement": "chat_user", "prefill": "It is:\n"}}, "B"),
        ({"prompt": {"placement": "chat_user", "prefill": "It is ("}}, "B"),
        ({"prompt": {"placement": "chat_user", "prefill": "**So:**"}}, " B"),
        (
            {
                "prompt": {"placement": "chat_user"},
                "goal": {"reasoning": {"tokens": 3, "then": "\nSo:"}},
            },
            " B",
        ),
    ],
)
def test_a_letter_has_a_space_unless_it_starts_a_reply_or_a_line(folder, tmp_path, job, y):
    assert read(folder, tmp_path / "e.jsonl", [QUESTION], **job)["y"][0] == y


@pytest.mark.parametrize("placement", ["before", "after", "chat_user", "chat_after", "chat_system"])
@pytest.mark.parametrize("in_the_row", [False, True])
def test_a_prefill_ends_the_input(searcher, folder, placement, in_the_row):
    keys = {"placement": placement, "typeable": True, "prefill": " no" if in_the_row else " it is"}
    row = {"x0": "the sea", "y": " a", "choices": [" a", " the"]} | {
        "prefill": " it is" * in_the_row
    }
    rows = [row, row | {"y": " the"}]
    results = searcher.sweep(rows, prompt=keys, progress=False).results()
    assert sorted(results["k"] > 0) == [False, True]
    for prompt, ids in results["prompt", "input_ids"].rows():
        text = prompt + "the sea" if placement == "before" else "the sea" + prompt
        if placement.startswith("chat"):
            turns = chats.typed(placement, prompt, "the sea")
            options = {"chat_template": chats.TRIMS, "add_generation_prompt": True}
            text = TOKENIZER.apply_chat_template(turns, tokenize=False, **options)
        assert ids == TOKENIZER.encode(text + " it is")


def test_rows_that_differ_only_in_prefill_or_choices_are_different_pairs(folder, tmp_path):
    row = {"x0": "the sea", "y": " a"}
    rows = [row, row | {"prefill": " is"}, row | {"prefill": " was"}]
    assert read(folder, tmp_path / "p.jsonl", rows)["pair_id"].n_unique() == 3
    rows = [row | {"choices": [" a", other]} for other in (" the", " an")]
    assert read(folder, tmp_path / "p.jsonl", rows)["pair_id"].n_unique() == 2


@pytest.mark.parametrize(
    ("rows", "job", "message"),
    [
        (
            [QUESTION, QUESTION | {"answer": 3}],
            {"targets": "wrong"},
            "row 2 (line 2): the answer '3' points to none",
        ),
        ([QUESTION | {"answer": "E"}], {}, "an index from 0 to 2"),
        ([QUESTION | {"choices": "['1' '4' '0']"}], {}, "with commas between them"),
        ([QUESTION | {"choices": "red or blue"}], {}, "a list of texts"),
        ([{"x0": "sea", "y": " the", "choices": [" a", " an"]}], {}, "not among the choices"),
        ([{"x0": "sea", "y": " a"}], {"targets": "wrong"}, "has no choices"),
        (
            [{"question": "sea", "endings": ["a", "b"], "answer": "1"}],
            {},
            "pairs.columns.choices=endings",
        ),
        (
            [{"question": "sea", "Answer A": "a", "Answer B": "b", "answer": "A"}],
            {},
            "call them A, B",
        ),
        (
            [QUESTION | {"prefill": "<think>"}],
            {"goal": {"reasoning": {"tokens": 2, "then": "."}}},
            "Set goal.reasoning.until",
        ),
        ([QUESTION], {"goal": {"within": 3}}, "use goal.reasoning"),
        ([{"x0": "sea", "y": "the", "prefill": " is "}], {}, "move the end of the prefill"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_choices_that_could_be_misread_are_refused(folder, tmp_path, rows, job, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(folder, tmp_path / "e.jsonl", rows, **job)


def test_the_shipped_study_asks_the_same_pairs_with_and_without_reasoning():
    variants = load_study(find_job("smollm2-reasoning"), {"model": models.SMOL_INSTRUCT})
    direct, reasoned = (make_plan(variant.job) for variant in variants)
    assert direct.pairs({})["pair_id"].equals(reasoned.pairs({})["pair_id"])
    assert direct.pairs({})["state_id"].n_unique() == 30
    assert [plan.resolved.job.goal.reasoning.tokens for plan in (direct, reasoned)] == [0, 48]
