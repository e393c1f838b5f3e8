"""The benchmarks' arithmetic, and that they run. No test looks at a speed."""

import sys
from itertools import islice
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import ablation, families, goals, gpu, memorisation, precision, search, universal
from benchmarks.common import algorithm_1_tokens, published_rows, reach
from benchmarks.miniprompt import MiniPrompt
from benchmarks.rates import ProductCounter
from benchmarks.remembering import Remembering
from benchmarks.stand_in import StandIn
from sweeper import open_run
from sweeper.core.constraints import Pair
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search.climb import climb
from sweeper.search.fast_ladder import FastLadder
from tests.integration.engines.support import mixed_batch
from tests.support import models
from tests.test_search import FAST, RULES, STATE


@pytest.fixture
def table(tmp_path):
    """In the authors' form. Row i was reached with i + 1 tokens."""
    rows = [
        {
            "question": f"the cat sat {i}",
            "question_ids": "[1, 2, 3]",
            "answer": "abcdef"[i],
            "answer_ids": f"[{10 + i}]",
            "best_prompt_ids": str([11] * (i + 1)),
            "base_correct": False,
            "prompt_correct": True,
        }
        for i in range(6)
    ]
    pl.DataFrame(rows).write_csv(tmp_path / "table.csv")
    return tmp_path / "table.csv"


@pytest.fixture
def printed(monkeypatch, capsys):
    def run(benchmark, *arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        benchmark.main()
        return capsys.readouterr().out

    return run


def cells(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[2:]}


def test_tuning_and_measuring_share_no_row(table):
    assert published_rows(table, 6, 0, tuning=True)["k"].to_list() == [1, 3, 5]
    assert published_rows(table, 6, 0)["k"].to_list() == [2, 4, 6]


def test_algorithm_1_is_charged_for_each_rung_up_to_its_witness():
    scans = 50257 * (9 + 10 + 11)
    assert algorithm_1_tokens(8, 0) == 8
    assert algorithm_1_tokens(8, 3) == 8 + scans
    assert algorithm_1_tokens(8, None) == 8 + scans + 34 * 770 * (12 + 14 + 16 + 18)


def test_a_miss_counts_at_no_length():
    assert reach([0, 3, 10, None], [0, 2, 3, 10]) == [25, 25, 50, 75]


def test_remembering_saves_passes_and_changes_no_result_or_cost():
    calls = []

    class Watched(StandIn):
        def score(self, batch):
            calls.append(batch)
            return super().score(batch)

    pairs = {f"{i:x}": Pair((*STATE, i // 2), (i % 2,)) for i in range(10)}
    remembering, counts = Remembering(Watched()), []
    for ladder in (FAST, FastLadder(FAST.alphabet_size, share=0.2), FAST):
        plain = climb(StandIn(), RULES, ladder, pairs, budget=4000)
        assert climb(remembering, RULES, ladder, pairs, budget=4000) == plain
        counts.append(len(calls))
    assert 0 < counts[1] == counts[2]


@pytest.mark.lengthy
def test_the_search_benchmark_prints_what_its_runs_hold(printed, table, tiny, tmp_path):
    plot, kept = tmp_path / "plot.png", tmp_path / "kept"
    options = ["--model", tiny, "--targets", "top75", "--plot", plot, "--keep", kept]
    ((_, fast),) = (rows := cells(printed(search, table, *options))).items()
    assert cells(printed(search, table, *options)) == rows
    status = (run := open_run(kept / "fast")).status()
    assert fast["tokens a pair"] == f"{status['model_tokens'] / 3:,.0f}"
    assert run.results()["base_rank"].to_list() == [0, 37, 74]
    assert fast["mean k"] == f"{run.results()['k'].fill_null(11).mean():.2f}"
    assert fast["10"] == f"{100 * status['reached'] / 3:.1f}"
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_ablation_runs_every_variant(printed, table, tiny):
    rows = cells(printed(ablation, table, "--model", tiny, "--budget", 6000))
    assert list(rows) == ["all ideas", *ablation.VARIANTS]
    assert rows["no echoes"]["tokens a pair"] != rows["all ideas"]["tokens a pair"]


@pytest.mark.parametrize("method", ["score", "token_gradients"])
def test_counted_operations_equal_torchs_own_count(method):
    engine, batch = TorchEngine(models.tiny_model("llama")), mixed_batch()
    requests = batch if method == "score" else [(problem, rows[0]) for problem, rows in batch]
    engine.score(batch)  # fills the cache of prefixes
    ours = ProductCounter(engine.model)
    with FlopCounterMode(display=False) as theirs:
        getattr(engine, method)(requests)
    counts = theirs.get_flop_counts()["Global"]
    # A gradient ends in one more product, with the embedding table.
    by_token = 0 if method == "score" else 2 * 128 * 300 * sum(len(p) for _, p in requests)
    assert ours.operations + by_token == counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]


def test_the_gpu_benchmarks_share_is_its_operations_over_the_matrix_rate(printed, monkeypatch):
    counters = []
    monkeypatch.setattr(
        gpu, "ProductCounter", lambda m: counters.append(ProductCounter(m)) or counters[0]
    )
    # By this clock, the searches do exactly a billion operations a second.
    monkeypatch.setattr(
        gpu, "time", SimpleNamespace(perf_counter=lambda: counters[0].operations / 1e9)
    )
    monkeypatch.setattr(gpu, "matrix_rate", lambda *_: 4e9)
    text = printed(gpu, "--tiny", "--shapes", "Qwen-7B", "--pairs", 10, 4, "--budget", 600)
    assert text.count("| 25% |") == 2
    assert "Qwen-7B: " in text
    assert "matrix products" in text


def test_the_families_benchmark_builds_every_family_on_the_packed_path(printed, monkeypatch):
    monkeypatch.setattr(families, "race", lambda _: {"packed": 2, "general": 3})
    rows = cells(printed(families, "--layers", 1, "--split"))
    assert {"gpt2", "mixtral", "gemma4_text"} < set(rows)
    assert {row["times as fast as the general path"] for row in rows.values()} == {"1.50"}


def test_in_float32_another_batch_shape_takes_next_to_nothing_from_a_margin(printed, table, tiny):
    rows = cells(printed(precision, table, "--model", tiny).partition("\n")[2])
    assert list(rows) == list(precision.SHAPES)
    assert all(abs(float(row["most"])) < 1e-4 for row in rows.values())


def test_the_goals_benchmark_prints_what_its_runs_hold(printed, table, tiny, tmp_path, shared_ray):
    options = ["--model", tiny, "--budget", 1500, "--keep", tmp_path, "--goals", "anything-but"]
    row, run = (
        cells(printed(goals, table, *options))["anything-but"],
        open_run(tmp_path / "anything-but"),
    )
    assert (row["0"], run.results()["base_rank"].max()) == ("0.0", 0)
    assert row["10"] == f"{100 * run.status()['reached'] / 3:.1f}" != "0.0"


def test_miniprompt_goes_up_by_five_and_down_by_one():
    class NeedsEight(StandIn):
        def margin(self, problem, prompt):
            return 1.0 if len(prompt) >= 8 else -6.0

    pairs = {"a": Pair((), (1, 2, 3)), "b": Pair((), (1,))}
    climbed = climb(NeedsEight(), RULES, MiniPrompt(128, steps=2), pairs, budget=None)
    assert [[attempt.k for attempt in attempts] for attempts in climbed.values()] == [
        [0, 5, 10, 9, 8, 7],
        [0, 5],
    ]


def test_the_memorisation_benchmark_scores_a_miss_as_its_rival_does(printed, tiny, tmp_path):
    (file := tmp_path / "texts.txt").write_text("Rain fell, and then it stopped.")
    options = ["--model", tiny, "--max-k", 5, "--budgets", 3000, "--cap", 3000]
    rows = cells(printed(memorisation, file, *options))
    assert [(row["found"], row["mean ratio"]) for row in rows.values()] == [("0", "0.20")] * 3


def test_mean_gradient_gcg_lowers_the_loss_and_pays_for_every_pair():
    engine = TorchEngine(models.tiny_model("llama"))
    problems = [RULES.problem(Pair((state, 2, 3), (7,))) for state in range(3)]
    steps = universal.mean_gradient_gcg(engine, problems, start := np.array([1, 1]), 8, 0)
    prompt, spent = next(islice(steps, 2, None))
    scores = engine.score([(problem, np.stack([start, prompt])) for problem in problems])
    before, after = np.mean([scored.loss for scored in scores], axis=0)
    assert after < before
    assert spent == 3 * len(problems) * (8 + 2) * 5
