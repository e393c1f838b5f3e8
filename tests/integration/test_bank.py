"""The token bank, the search that it guides, and what both are charged."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.stand_in import StandIn
from sweeper import Searcher
from sweeper.core.constraints import Layout, Pair, PromptConstraints
from sweeper.core.problem import Alphabet, Problem
from sweeper.engines.regression import Surrogate
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search import bank as banks
from sweeper.search.climb import add_bank, climb
from sweeper.search.ladders import ListedLadder, Rung, decide
from tests.support import models
from tests.support.helpers import write_pairs
from tests.support.searches import FAST, IDS, RULES, STATE, attempts_of
from tests.support.sweeps import attempts_of as stored_attempts
from tests.support.sweeps import audit, sweeping

BANK_TOKENS = 2 * len(IDS)
SURROGATE = [{"method": "surrogate", "k": 2}]


def make_random_bank(tokens, features=16):
    table = np.random.default_rng(0).normal(size=(1, tokens, features)) / features**0.5
    return Alphabet(np.arange(tokens), table.astype(np.float16))


def test_a_bank_is_the_same_however_its_work_is_cut_up(monkeypatch):
    monkeypatch.setattr(banks, "_SAMPLE", 200)
    engine = TorchEngine(models.tiny_model("llama"))
    whole = add_bank(engine, RULES).alphabet.bank
    monkeypatch.setattr(banks, "_TOKENS_A_CALL", 7)
    engine.batch_tokens = 20
    pieces = add_bank(engine, RULES).alphabet.bank
    # A component's sign is arbitrary, so compare how alike the tokens are.
    likeness = [np.float32(bank[-1]) @ np.float32(bank[-1]).T for bank in (whole, pieces)]
    assert likeness[0] == pytest.approx(likeness[1], abs=0.02)
    assert np.linalg.norm(whole, axis=2).mean() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("layout", "tables"), [(Layout(), 2), (Layout(lead=(1,)), 1), (Layout(prompt_first=False), 1)]
)
def test_tokens_that_a_model_cannot_tell_apart_get_the_same_features(layout, tables):
    model = models.tiny_model("llama")
    model.get_input_embeddings().weight[201] = model.get_input_embeddings().weight[17]
    constraints = PromptConstraints(Alphabet(IDS[5:]), IDS, layout)
    bank = add_bank(TorchEngine(model), constraints).alphabet.bank
    assert bank.shape[:2] == (tables, len(IDS) - 5)
    distances = np.linalg.norm(bank[0] - bank[0, 17 - 5], axis=1)
    assert sorted(np.argsort(distances)[:2] + 5) == [17, 201]


def test_the_regression_finds_each_positions_best_token_without_having_seen_it():
    alphabet, rng = make_random_bank(2000), np.random.default_rng(1)
    effects = rng.normal(size=(2, 16)) @ alphabet.bank[0].T
    best = effects.argmax(1)
    prompts = rng.choice(np.setdiff1d(alphabet.ids, best), (200, 2))
    merits = np.float32(effects[0, prompts[:, 0]] + effects[1, prompts[:, 1]])
    merits[:3] = -np.inf, np.nan, np.inf
    problem, surrogate = Problem((), STATE, (5,), alphabet), Surrogate(torch.device("cpu"))
    free, banned = surrogate.shortlist(
        [
            (problem, prompts, merits, 5),
            (replace(problem, banned=(best[0],)), prompts, merits, 2500),
        ]
    )
    assert [token in tokens for token, tokens in zip(best, free, strict=True)] == [True, True]
    assert [len(set(tokens) - {best[0]}) for tokens in banned] == [len(banned[0])] * 2 == [1999] * 2


def test_it_finds_the_one_witness_among_thousands_in_a_few_tries():
    alphabet = make_random_bank(5000)
    effects = alphabet.bank[0] @ np.random.default_rng(2).normal(size=16)
    threshold = np.sort(effects)[-2:].mean()

    class Linear(StandIn):
        shortlist = Surrogate(torch.device("cpu")).shortlist

        def margin(self, problem, prompt):
            return float(effects[prompt[0]] - threshold) if len(prompt) else -1.0

    constraints, ladder = (
        PromptConstraints(alphabet, alphabet.ids),
        ListedLadder((Rung("surrogate", 1),)),
    )
    attempt = attempts_of(Linear(), ladder, budget=100 * 5, constraints=constraints)[-1]
    assert (attempt.reached, attempt.prompt) == (True, (effects.argmax(),))


def test_the_regressions_arithmetic_is_charged_and_stays_within_the_budget():
    def count_tries(parameters):
        scored = []

        class Counting(StandIn):
            def score(self, batch):
                scored.extend(len(prompts) for _, prompts in batch)
                return super().score(batch)

        engine = Counting(free=0, steering=0, parameters=parameters)
        attempts = attempts_of(engine, ListedLadder((Rung("surrogate", 3),)), budget=7000)
        assert 6000 < sum(attempt.model_tokens for attempt in attempts) <= 7000
        return sum(scored)

    assert count_tries(2000) < 0.7 * count_tries(10**9)


def test_a_ban_holds_in_every_prompt_that_the_regression_proposes():
    engine, seen = TorchEngine(models.tiny_model()), set()
    score = engine.score

    def watch(batch):
        seen.update(token for _, prompts in batch for token in prompts.ravel().tolist())
        return score(batch)

    engine.score = watch
    constraints = PromptConstraints(Alphabet(IDS[40:60:2]), IDS, forbid_target=True, min_margin=99)
    attempts_of(engine, ListedLadder((Rung("surrogate", 2),)), 44, 3000, constraints)
    assert seen == set(range(40, 60, 2)) - {44}


def test_fast_takes_the_bank_from_a_budget_on_and_says_when_that_brings_more():
    engine, pairs = StandIn(free=0, steering=0), {"a": Pair(STATE, (5,))}
    ladder, methods = replace(FAST, bank_budget=2000), []
    for budget in (1999, 2000):
        attempts = climb(engine, RULES, ladder, pairs, budget=budget)["a"]
        methods.append({attempt.method for attempt in attempts} & {"refine", "surrogate"})
        needs = decide(ladder, attempts, len(STATE), budget).needs_budget
        assert decide(ladder, attempts, len(STATE), needs).step is not None
    assert methods == [{"refine"}, {"refine", "surrogate"}]


@pytest.fixture
def job(tiny, tmp_path):
    pairs = write_pairs(tmp_path / "p.jsonl", 7)
    return {"model": tiny, "pairs": pairs, "ladder": SURROGATE, "budget": 900, "audit": 0}


def count_searched(run):
    return run.attempts()["model_tokens"].sum()


def test_a_run_pays_for_its_bank_once(job, tmp_path):
    with sweeping() as run:
        first = run(job, out := tmp_path / "run")
        assert first.status()["model_tokens"] == count_searched(first) + BANK_TOKENS
        assert first.results()["model_tokens"].sum() == first.status()["model_tokens"]
        grown = run(job, out, pairs=write_pairs(tmp_path / "p.jsonl", 9), budget=1500)
        assert grown.status()["model_tokens"] == count_searched(grown) + BANK_TOKENS
        audit(grown, 1, 100, {}, run.executor)
    assert list(out.rglob("bank.npy")) == [out / "bank.npy"]


@pytest.mark.parametrize("harm", [None, "lost", "torn"])
def test_a_stopped_run_resumes_to_the_same_result_whatever_befell_its_bank(
    job, tmp_path, harm, warnings
):
    with sweeping(StandIn(steering=0.01)) as run:
        calm = run(job, tmp_path / "calm")
        run(job, out := tmp_path / "run", stop_after=8)
        if harm == "lost":
            (out / "bank.npy").unlink()
        if harm == "torn":
            (out / "bank.npy").write_bytes((out / "bank.npy").read_bytes()[:200])
        resumed = run(out)
    assert stored_attempts(resumed) == stored_attempts(calm)
    assert resumed.status()["model_tokens"] == calm.status()["model_tokens"]
    assert any("learnt again" in line for line in warnings()) == bool(harm)


def test_a_searcher_learns_a_bank_once_for_a_model_as_it_is(monkeypatch):
    model, learnt, activations = models.tiny_model(), [], TorchEngine.activations

    def watch(engine, batch):
        learnt.extend(len(ids) for (ids,) in batch)
        return activations(engine, batch)

    monkeypatch.setattr(TorchEngine, "activations", watch)
    searcher = Searcher(model, models.tiny_tokenizer(), ladder=SURROGATE, budget=200)
    said = int(model(torch.tensor([STATE])).logits[0, -1].argmax())
    assert (searcher.reach(STATE, [said]).model_tokens, learnt) == (len(STATE), [])
    first, again = (searcher.reach(STATE, [5]) for _ in range(2))
    assert first == again and first.model_tokens > (once := sum(learnt)) * 2 > 0
    model.get_input_embeddings().weight *= 2
    searcher.reach(STATE, [5])
    assert sum(learnt) == 2 * once
