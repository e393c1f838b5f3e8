"""One prompt for many pairs."""

import json
import random

import polars as pl
import pytest

from sweeper import InputError, RunError, open_run
from sweeper.execution.local import LocalExecutor
from sweeper.planning.request import make_request
from sweeper.results.universal import open_universals
from sweeper.store.task_log import TaskLog
from tests.support import models
from tests.support.helpers import thorough
from tests.support.sweeps import sweep, universal

pytestmark = pytest.mark.usefixtures("blank_figures")

SAYABLE = [40, 41, 42, 43, 44, 45]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save_steerable(tmp_path_factory.mktemp("steerable"), SAYABLE)


@pytest.fixture(scope="module")
def executor():
    with LocalExecutor() as executor:
        yield executor


@pytest.fixture
def search(executor):
    def search(job, out=None, holdout=None, **keys):
        request = make_request(job, keys | ({"out": out} if out else {}), "universal")
        return universal(request, holdout, executor).summarise()

    return search


def job_for(model, file, targets=(40,) * 20, **keys):
    rng = random.Random(0)
    states = [rng.choices(range(50, 300), k=rng.randint(3, 6)) for _ in range(20)] * 2
    pairs = zip(states, targets, strict=False)
    file.write_text("".join(json.dumps({"x0_ids": x0, "y_ids": [y]}) + "\n" for x0, y in pairs))
    return {"model": model, "pairs": file, "max_k": 2, "budget": 6000, "replicas": 1, **keys}


@pytest.mark.parametrize("placement", ["before", *thorough("after")])
def test_the_shares_are_what_generate_gives(model, search, tmp_path, placement):
    job = job_for(model, tmp_path / "p.jsonl", prompt={"placement": placement})
    findings = search(job, tmp_path / "out")
    plain, states = models.load(model), pl.read_ndjson(job["pairs"])["x0_ids"].to_list()
    assert (len(findings["held_out_rows"]), [point["k"] for point in findings["prompts"]]) == (
        6,
        [0, 1, 2],
    )
    for point in findings["prompts"]:
        prompt, hits = point["prompt_ids"], {True: [], False: []}
        for row, state in enumerate(states):
            ids = prompt + state if placement == "before" else state + prompt
            hits[row in findings["held_out_rows"]].append(models.generates(plain, ids, [40]))
        assert len(prompt) <= point["k"]
        assert point["searched"] == pytest.approx(sum(hits[False]) / 14)
        assert point["low"] <= point["held_out"] == pytest.approx(sum(hits[True]) / 6)
    assert findings["prompts"][-1]["searched"] > findings["prompts"][0]["searched"] + 0.3


@pytest.mark.thorough
def test_held_out_pairs_have_no_say_in_the_prompt_or_its_bans(model, search, tmp_path):
    keys = {"prompt": {"forbid_target": True, "placement": "after"}}
    targets = [40] * 20 + [41] * 20
    first = search(job_for(model, tmp_path / "p.jsonl", targets, **keys), tmp_path / "first")
    held_out, last = first["held_out_rows"], first["prompts"][-1]
    assert {row % 20 for row in held_out} == {row for row in held_out if row < 20}
    assert len(held_out) == 12
    assert not {40, 41} & {token for point in first["prompts"] for token in point["prompt_ids"]}
    for row in held_out:
        targets[row] = last["prompt_ids"][0] if row < 20 else 49
    second = search(job_for(model, tmp_path / "p.jsonl", targets, **keys), tmp_path / "second")
    for name in ("prompt_ids", "searched"):
        assert [point[name] for point in second["prompts"]] == [
            point[name] for point in first["prompts"]
        ]
    assert second["prompts"][-1]["held_out"] == 0 < last["held_out"]


def test_a_held_out_pair_is_not_reached_by_a_prompt_that_it_bans(model, search, tmp_path):
    keys = {"prompt": {"forbid_target": True, "allow": [41], "placement": "after"}}
    job = job_for(model, tmp_path / "p.jsonl", goal={"avoid": True}, max_k=1, budget=300, **keys)
    held_out = search(job, tmp_path / "first")["held_out_rows"]
    job_for(model, tmp_path / "p.jsonl", [41 if row in held_out else 40 for row in range(20)])
    unprompted, prompted = search(job, tmp_path / "second")["prompts"]
    assert unprompted["held_out"] > 0
    assert prompted["held_out"] == (0 if prompted["prompt_ids"] else unprompted["held_out"])


def test_it_resumes_from_its_folder_to_the_same_end(model, search, executor, tmp_path, monkeypatch):
    job, add = job_for(model, tmp_path / "p.jsonl", [40, 41] * 10), TaskLog.add
    whole = search(job, tmp_path / "whole", 0.5)

    def stopping(log, key, result):
        add(log, key, result)
        if key == "2/1":
            executor.stop.set()

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Stopped"):
        patch.setattr(TaskLog, "add", stopping)
        search(job, out := tmp_path / "cut", 0.5)
    executor.stop.clear()
    assert open_universals(str(out)).summarise()["lengths_left"] == 1
    job["pairs"].unlink()
    assert search(out) == search(out) == whole | {"out": str(out)}
    for change, message in (({"holdout": 0.2}, "holdout was 0.5"), ({"budget": 9}, "budget was")):
        with pytest.raises(InputError, match=message):
            search(out, **change)


def test_it_stands_beside_a_sweep_in_the_report(model, executor, cli, tmp_path):
    job = job_for(model, tmp_path / "p.jsonl", out=tmp_path / "run")
    rows = sweep(make_request(job, {}), executor).results()
    findings = json.loads(cli("universal", job["out"], "--budget", 4000, "--json").out)
    swept_k = rows.filter(pl.col("row").is_in(findings["held_out_rows"]))["k"]
    assert [point["per_pair"] for point in findings["prompts"]] == [
        (swept_k <= k).sum() / 6 for k in range(3)
    ]
    assert "with a prompt for each" in cli("status", findings["out"]).out
    assert "sweeper universal" in cli("run", findings["out"]).err
    for folder in (tmp_path / "run", tmp_path / "run/universal"):
        assert cli("report", folder).code == 0
        assert "One prompt for many pairs" in (folder / "report/index.html").read_text()
        shares = pl.read_csv(folder / "report/universal.csv")["held_out", "per_pair"].to_dicts()
        assert shares == [{key: point[key] for key in shares[0]} for point in findings["prompts"]]


def test_sampled_states_can_share_a_target_and_none_need_be_held_out(tiny, search, tmp_path):
    pairs = {"states": 5, "lengths": [4], "y": " the"}
    job = {"model": tiny, "pairs": pairs, "max_k": 1, "budget": 100, "replicas": 1}
    findings = search(job, tmp_path / "out", 0)
    assert (findings["held_out_rows"], findings["prompts"][1]["held_out"]) == ([], None)
    assert set(open_universals(findings["out"]).stored.pairs("y")["y"]) == {" the"}
    with pytest.raises(InputError, match="is a share"):
        search(job, tmp_path / "other", 30)


def test_from_a_sweep_it_resumes_and_keeps_to_that_sweeps_inputs(
    model, search, executor, tmp_path, warnings
):
    job = job_for(model, tmp_path / "p.jsonl", [40, 41] * 10, out=tmp_path / "run", max_k=1)
    sweep(make_request(job, {"budget": 300}), executor)
    first = search(job["out"], max_k=2, budget=100)
    assert "only openings were tried" in warnings()[-1]
    assert [point["per_pair"] for point in first["prompts"]] == [None] * 3
    assert search(job["out"], max_k=2) == search(first["out"]) == first
    beside = open_universals(first["out"]).summarise(open_run(job["out"]))
    assert [point["per_pair"] is None for point in beside["prompts"]] == [False, False, True]
    with pytest.raises(InputError, match=r"another 'prompt\.placement'"):
        search(job["out"], tmp_path / "other", **{"prompt.placement": "after"})
