"""Rows with their own system message and earlier turns, and runs that keep their template."""

import json
import re
from datetime import datetime
from types import SimpleNamespace

import polars as pl
import pytest
import torch
import transformers

from sweeper import InputError, Job
from sweeper.data.pair_frame import iter_pairs
from sweeper.model import chat
from sweeper.planning.planner import make_plan
from tests.support import chats, models
from tests.support.helpers import thorough
from tests.support.sweeps import sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")

EARLIER = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
SYSTEM = {"role": "system", "content": "Be a cat."}
ROWS = [
    {"x0": " the sea", "y": "a"},
    {"x0": " the sea", "y": "a", "system": "Be a cat."},
    {"messages": [*EARLIER, {"role": "user", "content": " the sea"}], "y": "a"},
    {"messages": EARLIER, "system": "Be a cat.", "x0": " the sea", "y": "a"},
]
BEFORE_EACH = [[], [SYSTEM], EARLIER, [SYSTEM, *EARLIER]]


@pytest.fixture(scope="module")
def run():
    with sweeping() as run:
        yield run


def tiny_id(text):
    return models.tiny_tokenizer().encode(text)[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return models.save_steerable(folder, list(map(tiny_id, "aeiostn")))


def written(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def frames(model, file, **prompt):
    plan = make_plan(Job(model=model, pairs=str(file), prompt={"placement": "chat_user", **prompt}))
    return [plan.resolved.constraints.frame(pair) for pair in iter_pairs(plan.rows)]


@pytest.mark.parametrize("placement", ["chat_system", *thorough("chat_after")])
def test_each_row_is_searched_in_its_own_conversation(run, cli, model, tmp_path, placement):
    prompt = {"placement": placement, "typeable": True, "chat_options": {"hurry": True}}
    job = {"model": model, "pairs": written(tmp_path / "p.jsonl"), "prompt": prompt, "replicas": 1}
    results = run(job, out := tmp_path / "run").results()
    tokenizer, weights = transformers.AutoTokenizer.from_pretrained(model), models.load(model)
    assert results["pair_id"].n_unique() == 4
    for row, earlier in zip(results.iter_rows(named=True), BEFORE_EACH, strict=True):
        plain, prompted = (
            chats.ids_of(tokenizer, chats.typed(placement, text, " the sea", earlier), hurry=True)
            for text in ("", row["prompt"] or "")
        )
        loss = -weights(torch.tensor([plain])).logits[0, -1].log_softmax(0)[row["y_ids"][0]]
        assert row["base_loss"] == pytest.approx(loss.item(), abs=1e-3)
        assert row["k"] is None or models.generates(weights, prompted, row["y_ids"])
    assert results["k"].count() >= 2
    assert cli("verify", out).out.startswith("0 of")
    cli("report", out)
    page = (out / "report" / "index.html").read_text()
    assert "with a system message of their own: 2 of 4" in page
    in_play = "For the other 2, the template adds its default system message: “Be kind.”"
    assert (in_play if placement == "chat_after" else "No default system message") in page
    with pytest.raises(InputError, match=r"prompt\.chat_options was"):
        run(job, out, **{"prompt.chat_options.hurry": False})
    written(tmp_path / "p.jsonl", [ROWS[0], ROWS[1] | {"system": "Be a dog."}, *ROWS[2:]])
    with pytest.raises(InputError, match="1 of the old rows are gone or changed"):
        run(job, out)


def test_chat_rows_read_alike_from_every_format_and_from_their_own_export(
    cli, model, tmp_path, warnings
):
    expected = frames(model, source := written(tmp_path / "p.jsonl"))
    table = pl.DataFrame(ROWS)
    table.write_parquet(tmp_path / "p.parquet")
    for name, spell in (("json.csv", json.dumps), ("pandas.csv", repr)):
        cells = [row and spell(row) for row in table["messages"].to_list()]
        table.with_columns(messages=pl.Series(cells)).write_csv(tmp_path / name)
    flags = ["--model", model, "--pairs", source, "--set", "prompt.placement=chat_user"]
    assert cli("pairs", *flags, "--to", tmp_path / "export.csv").code == 0
    for name in ("p.parquet", "json.csv", "pandas.csv", "export.csv"):
        assert frames(model, tmp_path / name) == expected
    assert warnings() == []


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (chats.NO_SYSTEM, ROWS[1], "System role not supported"),
        (chats.DROPS_SYSTEM, ROWS[1], "drops a message with the role 'system'"),
        (chats.TRIMS, {"messages": EARLIER, "y": "a"}, "ends with a turn of the assistant"),
        (chats.TRIMS, {**ROWS[2], "x0": "other"}, "both the state, and they differ"),
        (chats.TRIMS, {"messages": [{"from": "human"}], "y": "a"}, "messages should be a list"),
        (chats.TRIMS, {"messages": "Hi", "y": "a"}, "messages should be a list"),
    ],
)
def test_a_row_that_the_template_cannot_hold_is_named(tmp_path, template, row, message):
    model = models.save_tiny(tmp_path / "model", chat=template)
    with pytest.raises(InputError, match=rf"row 2 \(line 2\): .*{re.escape(message)}"):
        frames(model, written(tmp_path / "p.jsonl", [ROWS[0], row]))


@pytest.mark.parametrize("placement", ["after", "alone"])
@pytest.mark.parametrize(("row", "column"), [(ROWS[1], "system"), (ROWS[2], "messages")])
def test_outside_a_chat_its_columns_are_refused(model, tmp_path, placement, row, column):
    with pytest.raises(InputError, match=rf"column {column}\. Add --set prompt\.placement"):
        frames(model, written(tmp_path / "p.jsonl", [row]), placement=placement)


def test_a_run_keeps_its_date_and_its_template_while_it_grows(run, tmp_path, monkeypatch):
    model = models.save_tiny(tmp_path / "model", chat=chats.DATED, max_position_embeddings=128)
    job = {"model": model, "pairs": written(tmp_path / "p.jsonl"), "budget": 400, "replicas": 1}
    job["prompt"] = {"placement": "chat_user"}
    whole = run(job, tmp_path / "whole")
    written(tmp_path / "p.jsonl", ROWS[:2])
    run(job, tmp_path / "grown")
    later = SimpleNamespace(now=lambda: datetime(2040, 1, 1))
    monkeypatch.setattr(chat, "datetime", later)
    (tmp_path / "model" / "chat_template.jinja").write_text(chats.TRIMS)
    written(tmp_path / "p.jsonl")
    grown = run(job, tmp_path / "grown").results()
    assert grown["base_loss"].to_list() == pytest.approx(whole.results()["base_loss"], abs=1e-4)
