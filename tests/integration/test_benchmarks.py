"""The benchmarks' arithmetic, and that they run. No test looks at a speed."""

import importlib
import json
import re
import shlex
import sys
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import certificates, engine, experiments, gpu, planted, recall, rivals, search
from benchmarks.common import sample_published
from benchmarks.rates import count_operations
from benchmarks.stand_in import StandIn
from sweeper import open_run
from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.problem import Alphabet
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search.climb import climb
from tests.support import models
from tests.support.helpers import ROOT

IDS = np.arange(models.TOKENS)
CORPUS = ROOT / "sweeper/data/corpus.txt"
ANY_PROMPT = PromptConstraints(Alphabet(IDS), IDS)


def write_table(folder):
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
    pl.DataFrame(rows).write_csv(path := folder / "table.csv")
    return path


def parse_table(text):
    """Return the cells of a printed table, by the row's name and then the column's."""
    lines = [line for line in text.splitlines() if line.startswith("|")]
    titles, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0]: dict(zip(titles, row, strict=True)) for row in rows}


def count_products(action):
    """Return torch's count of the operations in the action's linear layers."""
    with FlopCounterMode(display=False) as counter:
        action()
    counts = counter.get_flop_counts()["Global"]
    return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path)


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        module.main()
        return parse_table(capsys.readouterr().out)

    return run


def test_every_documented_command_takes_its_options(monkeypatch):
    def parse_and_stop(parser):
        _, unknown = parser.parse_known_args()
        assert not unknown
        raise StopIteration

    monkeypatch.setattr("argparse.ArgumentParser.parse_args", parse_and_stop)
    commands = re.findall(r"`(benchmarks\.[^`]+)`", (ROOT / "docs/performance.md").read_text())
    assert len(commands) > 10
    commands.append("benchmarks.search sweep TABLE --methods mac arca")
    for command in commands:
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        with pytest.raises(StopIteration):
            importlib.import_module(sys.argv[0]).main()


def test_the_rows_that_were_tuned_on_are_left_out(table):
    assert sample_published(table, 6, 0)["k"].to_list() == [2, 4, 6]


def test_algorithm_1_is_charged_for_each_rung_up_to_its_witness():
    scans = 50257 * (9 + 10 + 11)
    assert rivals.count_algorithm_1_tokens(8, 0) == 8
    assert rivals.count_algorithm_1_tokens(8, 3) == 8 + scans
    assert rivals.count_algorithm_1_tokens(8, None) == 8 + scans + 34 * 770 * (12 + 14 + 16 + 18)


def test_a_miss_is_reached_at_no_length_and_counts_as_11_in_the_mean():
    assert search.format_reach([0, 3, 10, None]) == ["25.0"] * 3 + ["50.0"] * 4 + ["75.0"]
    assert search.compute_mean_k([0, 3, 10, None]) == 6


def test_a_witness_that_generate_does_not_repeat_stops_the_benchmark(tiny):
    pairs = pl.DataFrame({"x0_ids": [[1, 2, 3]] * 2})
    results = search.replace_targets(tiny, pairs, 1).with_columns(prompt_ids=[], k=0)
    search.check_witnesses(tiny, "float32", results.head(1))
    with pytest.raises(SystemExit, match="generate says"):
        search.check_witnesses(tiny, "float32", results)


def test_a_sweep_is_not_timed_in_a_folder_that_is_in_use(run_benchmark, table):
    with pytest.raises(SystemExit, match="not empty"):
        run_benchmark(search, "sweep", table, "--keep", table.parent)


def test_the_goals_table_says_what_its_run_holds(run_benchmark, table, tiny, tmp_path):
    options = ["--model", tiny, "--budget", 1500, "--keep", tmp_path, "--goals", "anything-but"]
    row = run_benchmark(search, "goals", table, *options)["anything-but"]
    run = open_run(tmp_path / "anything-but")
    assert (row["0"], run.results()["base_rank"].max()) == ("0.0", 0)
    assert row["10"] == f"{100 * run.status()['reached'] / 3:.1f}" != "0.0"
    assert row["tokens a pair"] == f"{run.status()['model_tokens'] / 3:,.0f}"


def test_a_larger_budget_goes_only_to_the_longer_rows(run_benchmark, table, tiny, tmp_path):
    options = ["larger", table, "--model", tiny, "--keep", tmp_path, "--budget", 100]
    rows = run_benchmark(search, *options, "--from-k", 1)
    first, second = (open_run(tmp_path / name).results() for name in rows)
    assert second["pair_id"].to_list() == first.filter(pl.col("k") != 0)["pair_id"].to_list()
    reached = (first["k"] == 0).sum() + second["k"].count()
    assert rows["budget-100"]["10"] == f"{100 * reached / 3:.1f}" != rows["default"]["10"]


def test_the_audits_interval_runs_from_low_to_high(run_benchmark, table, tiny):
    options = ["--model", tiny, "--budget", 200, "--factor", 3, "--sample", 1]
    rows = run_benchmark(search, "audit", table, *options)
    run, estimate, low, high, _ = (float(row["10"]) for row in rows.values())
    assert run <= low <= estimate <= high and low < high
    costs = [int(rows[name]["tokens"].replace(",", "")) for name in ("the run", "the new run")]
    assert costs[0] <= 3 * 200 < costs[1]


@pytest.mark.parametrize("k", [1, 2])
def test_a_planted_pair_needs_a_prompt_and_has_its_witness(tiny, tmp_path, monkeypatch, k):
    sizes = {"k": k, "states": 2, "per_state": 4, "seed": 0}
    read = partial(planted.read_planted_pairs, tmp_path, tiny, CORPUS, **sizes)
    pairs, model = read(), models.load(tiny)
    assert pairs.height == 8
    for state, target, witness, _ in pairs.rows():
        assert len(witness) == k and models.generates(model, witness + state, target)
        assert not models.generates(model, state, target)
    monkeypatch.setattr(planted, "Planter", None)  # they are read from the folder now
    assert read().equals(pairs)


def test_recall_counts_a_pair_only_at_its_planted_length_or_below():
    pairs = pl.DataFrame(
        {"witness": [[1], [1], [1, 2], [1, 2], [1, 2]], "witnesses": [1, 5, 1, 1, 2]}
    )
    results = pl.DataFrame({"k": [2, 1, 1, None, 2], "model_tokens": [10, 20, 30, 40, 50]})
    assert recall.summarise_recall(pairs, results).rows() == [
        (1, 2, 50.0, 1, 0.0, 15),
        (2, 3, 66.7, 2, 50.0, 40),
    ]


def test_recall_rises_with_the_budget(run_benchmark, tiny, tmp_path):
    options = ["--model", tiny, "--k", 1, "--states", 1, "--pairs-folder", tmp_path]
    rows = run_benchmark(recall, CORPUS, *options, "--budgets", 200, 10**7)
    assert float(rows["200"]["recall"]) < float(rows["10,000,000"]["recall"]) == 100


def test_miniprompt_goes_up_by_five_and_down_by_one():
    class NeedsEight(StandIn):
        def margin(self, problem, prompt):
            return 1.0 if len(prompt) >= 8 else -6.0

    pairs = {"a": Pair((), (1, 2, 3)), "b": Pair((), (1,))}
    climbed = climb(NeedsEight(), ANY_PROMPT, rivals.MiniPrompt(128, steps=2), pairs, budget=None)
    lengths = [[attempt.k for attempt in attempts] for attempts in climbed.values()]
    assert lengths == [[0, 5, 10, 9, 8, 7], [0, 5]]


def test_a_text_scores_its_compression_ratio_and_a_miss_a_fifth(
    run_benchmark, tiny, tmp_path, monkeypatch
):
    shortest_prompts = {(7,) * 6: 2, (8,) * 4: 4}

    class KnowsTwoTexts(StandIn):
        def margin(self, problem, prompt):
            return 1.0 if len(prompt) >= shortest_prompts.get(problem.target, 99) else -6.0

    monkeypatch.setattr("sweeper.model.loading.EngineLoader.__call__", KnowsTwoTexts().__call__)
    texts = [{"y_ids": ids} for ids in (*shortest_prompts, [9] * 3)]
    (file := tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, texts)))
    options = ["--model", tiny, "--max-k", 6, "--budgets", 3000, "--cap", 20_000, "--controls", 2]
    rows = run_benchmark(experiments, "memorisation", file, *options)
    mean = f"{(6 / 2 + 4 / 4 + 1 / 5) / 3:.2f}"
    assert {name: tuple(row.values())[1:4] for name, row in rows.items()} == {
        "fast, budget 3,000": ("3", "1", mean),
        "fast, on random tokens": ("2", "0", "0.20"),
        "MiniPrompt": ("3", "1", mean),
    }


def test_mean_gradient_gcg_lowers_the_loss_and_pays_for_every_pair():
    llama = TorchEngine(models.tiny_model("llama"))
    problems = [ANY_PROMPT.problem(Pair((state, 2, 3), (7,))) for state in range(3)]
    steps = rivals.run_mean_gradient_gcg(llama, problems, start := np.array([1, 1]), 8, 0)
    prompt, spent = next(islice(steps, 2, None))
    scores = llama.score([(problem, np.stack([start, prompt])) for problem in problems])
    before, after = np.mean([scored.loss for scored in scores], axis=0)
    assert after < before
    assert spent == 3 * len(problems) * (8 + 2) * 5


@pytest.mark.thorough
def test_the_universal_rival_stops_once_it_is_level(run_benchmark, tiny):
    options = ["--model", tiny, "--y", "a", "--states", 5, "--k", 1, "--budget", 1500]
    rows = run_benchmark(experiments, "universal", CORPUS, *options, "--widths", 2, "--cap", 1000)
    assert list(rows)[-3:] == ["universal, k ≤ 1", "the target, repeated", "GCG, width 2"]
    ours, _, gcg = list(rows.values())[-3:]
    assert float(gcg["held out"]) >= float(ours["held out"])
    assert 0 < int(gcg["tokens"].replace(",", "")) < 1500


def test_packing_saves_every_family_the_work_of_padding(run_benchmark, monkeypatch):
    def count_in_place_of_timing(actions):
        return {name: count_products(action) for name, action in actions.items()}

    monkeypatch.setattr(engine, "race", count_in_place_of_timing)
    small = {"hidden_size": 128, "num_attention_heads": 2, "vocab_size": 64}
    monkeypatch.setattr(engine, "_FAMILY_SIZES", small)
    capped = {key: min(size, 64) for key, size in engine._SIZES_WHERE_KNOWN.items()}
    monkeypatch.setattr(engine, "_SIZES_WHERE_KNOWN", capped)
    rows = run_benchmark(engine, "families", "--layers", 1)
    gains = {name: float(row["times as fast as the padded path"]) for name, row in rows.items()}
    assert {"gpt2", "mixtral", "gemma4_text"} < set(gains)
    assert {name: gain for name, gain in gains.items() if not gain > 1.2} == {}


def test_the_engines_share_is_its_rate_over_the_limit(run_benchmark, table, tiny, monkeypatch):
    def run_once(actions, rounds):
        for action in actions.values():
            action()
        return {"plain": 2, "ours": 1}

    monkeypatch.setattr(engine, "race", run_once)
    monkeypatch.setattr(engine, "_PREFIX_TOKENS", 8)  # the tiny model has few positions
    parameters = sum(weight.numel() for weight in models.load(tiny).transformer.h.parameters())
    monkeypatch.setattr(engine, "matrix_rate", lambda *_: 2 * parameters * 1000)
    rows = run_benchmark(engine, "speed", table, "--model", tiny, "--rows", 0)
    plain, ours, limit = (int(row["tokens a second"].replace(",", "")) for row in rows.values())
    assert (ours, limit) == (2 * plain, pytest.approx(1000, rel=0.01))
    assert rows["the engine"]["of the limit"] == f"{ours / limit:.0%}"


def test_a_margin_loses_next_to_nothing_in_float32_only(run_benchmark, table, tiny):
    def find_most_lost(dtype):
        rows = run_benchmark(engine, "precision", table, "--model", tiny, "--dtype", dtype)
        assert list(rows) == list(engine.RERUNS)
        return max(abs(float(row["most logits lost"])) for row in rows.values())

    assert find_most_lost("float32") < 1e-4 < find_most_lost("bfloat16")


def test_the_exact_test_certifies_at_least_what_the_published_ones_do(run_benchmark, tiny):
    *published, exact = run_benchmark(certificates, "--models", tiny, "--k", 1).values()
    assert (exact["30"], exact["targets"]) == ("100", str(4 * 5 * len(certificates.DISTANCES)))
    assert all(int(row["all"]) < int(exact["all"]) for row in published)


@pytest.mark.parametrize("method", ["score", "swaps", "replay"])
def test_counted_operations_equal_torchs_count(method):
    workload, rng = gpu.RandomModel("Qwen-7B", tiny=True), np.random.default_rng(0)
    # A replay pads states of different lengths, and padding is left out of the count.
    lengths = (5, 5) if method == "replay" else (3, 8)
    problems = [ANY_PROMPT.problem(Pair(tuple(range(length)), (length,))) for length in lengths]
    batch = {
        "score": [(problem, rng.choice(IDS, (4, 3))) for problem in problems],
        "swaps": [(problem, rng.choice(IDS, 3), 8) for problem in problems],
        "replay": [(problem, (index, 1, 2)) for index, problem in enumerate(problems)],
    }[method]
    counted = count_products(lambda: list(getattr(workload.engine, method)(batch)))
    if method == "swaps":  # the embedding table then multiplies three gradients and the target
        counted -= 2 * 4 * len(batch) * workload.model.get_input_embeddings().weight.numel()
    assert count_operations(workload.model, method, batch) == counted


def test_the_gpu_benchmarks_share_is_its_operations_over_the_matrix_rate(
    run_benchmark, monkeypatch
):
    workload, clock = gpu.RandomModel("Qwen-7B", tiny=True), SimpleNamespace(seconds=0)

    def call_and_advance_clock(method, answer, batch):
        """By this clock, a search does exactly a billion operations a second."""
        clock.seconds += count_operations(workload.model, method, batch) / 1e9
        return answer(batch)

    for method in ("score", "swaps", "replay"):
        timed = partial(call_and_advance_clock, method, getattr(workload.engine, method))
        setattr(workload.engine, method, timed)
    monkeypatch.setattr(gpu, "RandomModel", lambda *_: workload)
    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    monkeypatch.setattr(gpu, "matrix_rate", lambda *_: 4e9)
    options = ["--tiny", "--shapes", "Qwen-7B", "--pairs", 4, "--warm-up", 2, "--budget", 600]
    assert run_benchmark(gpu, *options)["Qwen-7B"]["of the matrix rate"] == "25%"


def test_the_gpu_benchmarks_profile_finds_the_matrix_products():
    matrix = torch.ones(64, 64, device=gpu.DEVICE)
    assert "matrix products" in gpu.where_time_goes(lambda: matrix @ matrix)[0]
