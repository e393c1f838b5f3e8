"""The user's own columns, and tables of pairs as they are published."""

import json
from datetime import date

import polars as pl
import pytest

from sweeper import InputError, Job, Searcher, open_run
from sweeper.planning.planner import make_plan
from tests.support import chats, models

pytestmark = pytest.mark.usefixtures("blank_figures")

ROWS = [
    {"x0": f"the {word}", "y": y, "subject": subject, "level": level}
    for word, subject, level in (("sea", "007", 1), ("road", "=b", 2), ("rain", "007", None))
    for y in (" a", " the")
]
REWRITE = {
    "prompt": "{} is in",
    "subject": "The sea",
    "relation_id": "P17",
    "target_new": {"str": "the", "id": "Q1"},
    "target_true": {"str": "a", "id": "Q2"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_tiny(
        tmp_path_factory.mktemp("tiny"), chat=chats.TRIMS, max_position_embeddings=128
    )


@pytest.fixture(scope="module")
def searcher(folder):
    with Searcher(folder, budget=2500, max_k=3, audit=0) as searcher:
        yield searcher


def read(folder, pairs, **job):
    return make_plan(Job(model=folder, pairs=pairs, **job)).pairs({})


def test_own_columns_come_back_and_split_the_curve(searcher, cli, tmp_path):
    run = searcher.sweep(ROWS, out=tmp_path / "run", progress=False)
    results = run.results()
    assert (
        results["subject", "level"].to_dicts() == pl.DataFrame(ROWS)["subject", "level"].to_dicts()
    )
    curves = run.curve(by="subject")
    assert curves.columns == ["subject", "k", "epsilon", "low", "high", "pairs"]
    for subject, k, epsilon, pairs in curves["subject", "k", "epsilon", "pairs"].rows():
        ks = results.filter(subject=subject)["k"].fill_null(99)
        assert (epsilon, pairs) == ((ks > k).mean(), len(ks))
    assert run.curve(by="level")["level"].unique(maintain_order=True).to_list() == [1, 2, None]
    assert cli("report", run.location, "--by", "subject").code == 0
    table = pl.read_csv(tmp_path / "run/report/epsilon_by_subject.csv", infer_schema=False)
    assert set(table["subject"]) == {"007", "'=b"}
    assert "Did you mean 'subject'" in " ".join(
        cli("report", run.location, "--by", "subjet").err.split()
    )


def test_an_export_read_back_keeps_them_and_drops_the_old_results(searcher, cli, tmp_path):
    first = searcher.sweep(ROWS, progress=False)
    cli("export", first.location, "--to", tmp_path / "e.parquet")
    assert searcher.sweep(tmp_path / "e.parquet", progress=False).results().equals(first.results())


def test_any_name_and_any_type_comes_back_in_every_format(searcher, cli, tmp_path):
    own = {
        "k": [7],
        "source": ["mine"],
        "^a.*$": ["x"],
        "=day": [date(2020, 1, 2)],
        "tags": [["a"]],
    }
    own |= {"meta": [{"n": 1}], "image": [b"\xff"]}
    pl.DataFrame({"x0": "sea", "y": " a", **own}).write_parquet(tmp_path / "p.parquet")
    run = searcher.sweep(tmp_path / "p.parquet", progress=False)
    back = {
        "own_k": 7,
        "own_source": "mine",
        "^a.*$": "x",
        "=day": date(2020, 1, 2),
        "tags": ["a"],
        "meta": {"n": 1},
    }
    assert dict([*run.results().row(0, named=True).items()][-6:]) == back
    assert run.curve(by="source")["source"][0] == "mine"
    for suffix in ("csv", "jsonl", "parquet"):
        assert cli("export", run.location, "--to", tmp_path / f"e.{suffix}").code == 0
    assert '"\'=day"' in (tmp_path / "e.csv").read_text()
    assert cli("report", run.location, "--by", "k").code == 0
    rows = [{"x0": "sea", "y": " a", "odd": odd} for odd in (1, "two", [3], None)]
    assert searcher.sweep(rows, progress=False).results()["odd"].to_list() == [
        "1",
        "two",
        "[3]",
        None,
    ]


def test_a_column_can_be_added_to_a_finished_run_and_a_run_can_grow(searcher, tmp_path):
    bare = [{name: row[name] for name in ("x0", "y")} for row in ROWS]
    spent = searcher.sweep(bare[:4], out=tmp_path, progress=False).status()["model_tokens"]
    assert searcher.sweep(ROWS[:4], out=tmp_path, progress=False).status()["model_tokens"] == spent
    assert open_run(tmp_path).results()["level"].to_list() == [1, 1, 2, 2]
    assert searcher.sweep(ROWS, out=tmp_path, progress=False).results()["subject"].count() == 6


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_sharegpt_and_counterfact_are_read_as_they_are_published(folder, tmp_path, suffix):
    def save(rows):
        file = tmp_path / f"p.{suffix}"
        file.write_text(json.dumps(rows)) if suffix == "json" else pl.DataFrame(rows).write_parquet(
            file
        )
        return {"file": str(file)}

    said = [("system", "Be"), ("human", "Hi"), ("gpt", "Yes"), ("human", "And?"), ("gpt", "No")]
    chat = save([{"id": "c1", "conversations": [{"from": a, "value": b} for a, b in said]}])
    keys = {"prompt": {"placement": "chat_user"}}
    row = read(folder, chat, **keys).row(0, named=True)
    assert (row["x0"], row["y"], row["own:id"]) == ("And?", "No", "c1")
    assert [turn["role"] for turn in json.loads(row["messages"])] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert read(folder, chat | {"y": "So"}, **keys)["y"][0] == "So"
    with pytest.raises(InputError, match="holds chats, in its column conversations"):
        read(folder, chat)
    unfinished = [[], said[2:3], said[:2], said[:4]]
    chats = [{"conversations": [{"from": a, "value": b} for a, b in turns]} for turns in unfinished]
    assert read(folder, save(chats), **keys)["x0", "y"].rows() == [("Hi", "Yes")]
    facts = save([{"case_id": 3, "requested_rewrite": REWRITE}])
    names = ("x0", "y", "own:case_id", "own:relation_id")
    assert read(folder, facts)[names].rows() == [("The sea is in", " the", 3, "P17")]
    assert read(folder, facts | {"targets": "right"})["y"][0] == " a"
    with pytest.raises(InputError, match="row 1: requested_rewrite should be like"):
        read(folder, save([{"requested_rewrite": {"prompt": "{} is"}}]))


def test_a_dataset_with_no_text_is_a_table_of_pairs(folder, tmp_path):
    def save(name, rows):
        (tmp_path / name).mkdir()
        pl.DataFrame(rows).write_parquet(tmp_path / name / "train.parquet")
        return {"dataset": {"path": str(tmp_path / name)}}

    assert read(folder, save("pairs", ROWS))["x0", "y", "own:level"].rows()[2] == (
        "the road",
        " a",
        2,
    )
    exam = save("exam", [{"question": "Sea?", "choices": ["a", "b", "c"], "answer": 2}])
    assert read(folder, exam | {"targets": "wrong"})["y"].to_list() == [" A", " B"]
    other = save("other", [{"input": "sea", "output": " a"}])
    assert read(folder, other | {"columns": {"x0": "input", "y": "output"}})["y"][0] == " a"
    with pytest.raises(InputError, match=r"no column 'text'.*Nor is it a table of pairs"):
        read(folder, other)
    with pytest.raises(InputError, match=r"pairs\.states is for a corpus"):
        read(folder, exam | {"states": 5})
