"""The searches and ladders, against brute force and the budget's rules."""

from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.stand_in import StandIn
from sweeper import RunError
from sweeper.core.constraints import Layout, Pair, PromptConstraints
from sweeper.core.problem import Alphabet
from sweeper.engines.torch_engine import TorchEngine
from sweeper.search import Context, Score
from sweeper.search.climb import climb
from sweeper.search.effort import Tries
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.ladders import PAPER, ListedLadder, Rung, decide, shortest_witness
from sweeper.search.methods.openings import Openings
from tests.support import models
from tests.support.searches import FAST, IDS, RULES, STATE, attempts_of


def every_first_token(model, rest):
    return model(torch.tensor([[token, *rest] for token in IDS])).logits[:, -1]


def test_greedy_back_generation_equals_brute_force():
    model = models.tiny_model()
    target = int(every_first_token(model, STATE).mean(0).argmin())
    attempts, prompt = attempts_of(TorchEngine(model), ListedLadder(PAPER.rungs[:3]), target), ()
    assert [attempt.k for attempt in attempts] == [0, 1, 2, 3]
    for attempt in attempts[1:]:
        losses = -every_first_token(model, prompt + STATE).log_softmax(1)[:, target]
        prompt = (int(losses.argmin()), *prompt)
        assert attempt.prompt == prompt
        assert attempt.loss == pytest.approx(losses.min().item(), abs=1e-4)
        assert attempt.model_tokens == 301 * (len(STATE) + attempt.k)


def test_a_scan_proves_a_miss_only_if_no_candidate_had_the_target_on_top():
    model = models.tiny_model()
    logits, engine = every_first_token(model, STATE), TorchEngine(model)
    reachable, lowest_loss = set(logits.argmax(1).tolist()), logits.log_softmax(1).argmax(0)
    unprompted = int(model(torch.tensor([STATE])).logits[0, -1].argmax())
    passed_over = [y for y in reachable - {unprompted} if logits[lowest_loss[y]].argmax() != y]
    unreachable = int(logits.mean(0).argmin())
    assert passed_over
    for target in [*passed_over, unreachable]:
        scan = attempts_of(engine, ListedLadder(PAPER.rungs[:1]), target)[-1]
        assert (scan.method, scan.reached, scan.exhausted) == (
            "greedy",
            False,
            target == unreachable,
        )


def test_the_paper_ladder_is_algorithm_1():
    attempts = attempts_of(StandIn(free=0, steering=0), PAPER)
    assert [(a.method, a.k) for a in attempts[1:]] == [
        *(("greedy", k) for k in (1, 2, 3)),
        *(("gcg", k) for k in (4, 6, 8, 10)),
    ]
    assert attempts[4].model_tokens == (34 * (768 + 2) + 1) * (4 + 4)
    assert decide(PAPER, attempts[:4], 4, None).step.warm_start == attempts[3].prompt
    assert decide(PAPER, attempts, 4, None).needs_budget is None


def test_gcg_starts_with_the_last_prompt_on_its_right():
    points = []

    class Watched(StandIn):
        def swaps(self, batch):
            points.append((tuple(batch[0][1]), batch[0][2]))
            return super().swaps(batch)

    ladder = ListedLadder((Rung("greedy", 2), Rung("gcg", 5, {"steps": 1})))
    attempts = attempts_of(Watched(free=0, steering=0), ladder)
    assert [(prompt[3:], top) for prompt, top in points] == [(attempts[1].prompt, 128)]


@given(st.integers(4, 6000), st.integers(0, 299), st.sampled_from([0, 0.002, 0.05]), st.booleans())
def test_the_budget_is_a_cap_and_needs_budget_is_exact(budget, target, steering, listed):
    ladder = (
        ListedLadder((Rung("greedy", 1), Rung("refine", 3, budget=900), Rung("refine", 2)))
        if listed
        else FAST
    )
    attempts = attempts_of(StandIn(free=0, steering=steering, spread=2), ladder, target, budget)
    assert sum(attempt.model_tokens for attempt in attempts) <= budget
    if (needs := decide(ladder, attempts, 4, budget).needs_budget) is not None:
        assert needs > budget
        assert decide(ladder, attempts, 4, needs - 1).step is None
        assert decide(ladder, attempts, 4, needs).step is not None


@pytest.mark.parametrize("budget", [3_000, 30_000])
def test_a_pair_with_no_witness_uses_its_whole_budget(budget):
    attempts = attempts_of(StandIn(free=0, steering=0), FAST, budget=budget)
    assert budget - 100 < sum(attempt.model_tokens for attempt in attempts) <= budget
    assert attempts[-1].k == 10


def test_more_budget_shortens_witnesses_and_ends_in_a_whole_scan():
    engine = StandIn(free=0, steering=0.002, spread=1)
    pairs = {f"{y:x}": Pair(STATE, (y,)) for y in range(30)}
    small, large = (climb(engine, RULES, FAST, pairs, budget=b).values() for b in (3_000, 10**6))
    total = [
        sum(len(w.prompt) if (w := shortest_witness(a)) else 11 for a in run)
        for run in (small, large)
    ]
    assert total[1] < 0.7 * total[0]
    assert all(any(a.k == 1 and (a.reached or a.exhausted) for a in tried) for tried in large)


def test_a_hit_that_fails_its_replay_is_no_witness_and_the_search_goes_on():
    class Flattering(StandIn):
        def score(self, batch):
            return [
                replace(scores, margin=scores.margin * 0 + 1) for scores in super().score(batch)
            ]

    honest = StandIn(free=0, steering=0.02)
    witness = shortest_witness(
        attempts := attempts_of(Flattering(free=0, steering=0.02), FAST, budget=40_000)
    )
    assert honest.margin(RULES.problem(Pair(STATE, (5,))), witness.prompt) > 0
    assert not attempts[1].reached


def test_a_tie_counts_with_no_prompt_as_generate_breaks_it_and_never_with_one():
    model = models.tiny_model("llama")
    best = int(model(torch.tensor([STATE])).logits[0, -1].argmax())
    model.lm_head.weight[best - 1] = model.lm_head.weight[best]
    assert models.generates(model, STATE, [best - 1])
    (attempt,) = attempts_of(TorchEngine(model), FAST, best - 1, 500)
    assert (attempt.reached, attempt.margin, attempt.matched) == (True, 0, 1)
    assert shortest_witness(attempts_of(TorchEngine(model), FAST, best, 500)) is None


@pytest.mark.parametrize(
    "ladder", [FAST, ListedLadder((Rung("greedy", 2), Rung("gcg", 4, {"steps": 2})))]
)
def test_a_ban_holds_in_every_prompt_that_is_scored(ladder):
    seen = set()

    class Watched(StandIn):
        def score(self, batch):
            seen.update(token for _, prompts in batch for token in prompts.ravel().tolist())
            return super().score(batch)

    constraints = PromptConstraints(
        Alphabet(IDS[IDS != 42]),
        IDS,
        forbid_target=True,
        forbid_spellings=True,
        separators=(42, 9),
        spellings={43: (43, 44)},
    )
    attempts_of(Watched(free=0, steering=0, spread=1), ladder, 43, 20_000, constraints)
    assert len(seen) > 100
    assert not seen & {42, 43, 44}


def cheat(context):
    yield Score([[context.target[0]] * context.k])


def test_a_search_of_ones_own_cannot_get_round_a_ban():
    ladder = ListedLadder((Rung(f"{__name__}:cheat", 2),))
    with pytest.raises(RunError, match="token 5 is not allowed"):
        attempts_of(StandIn(free=0), ladder, constraints=replace(RULES, forbid_target=True))


def test_a_tiny_alphabet_does_not_hang():
    constraints = PromptConstraints(Alphabet(IDS[:1]), IDS)
    attempts = attempts_of(
        StandIn(free=0, steering=0), FastLadder(1), budget=10**9, constraints=constraints
    )
    assert sum(attempt.model_tokens for attempt in attempts) < 2000


def test_pairs_share_batches_and_do_not_affect_each_other():
    shared = []

    class Watched(StandIn):
        def score(self, batch):
            shared.append(len(batch))
            assert sum(len(p) * problem.length(p.shape[1]) for problem, p in batch) <= 768
            return super().score(batch)

    pairs = {f"{y:x}": Pair(STATE, (y,)) for y in range(20)}
    together = climb(Watched(), RULES, FAST, pairs, budget=4000)
    assert max(shared) >= 10
    assert together == climb(StandIn(batch_tokens=20), RULES, FAST, pairs, budget=4000, at_once=1)
    assert together != climb(StandIn(), RULES, FAST, pairs, budget=4000, seed=1)


def test_a_gcg_rung_that_is_cut_short_keeps_a_witness_that_it_scored():
    attempts = attempts_of(StandIn(free=0), ListedLadder((Rung("gcg", 4),)), budget=1000)
    assert attempts[-1].reached


def test_a_raised_min_margin_is_climbed_to_at_the_shortest_length():
    model = models.tiny_model()
    top = every_first_token(model, STATE).topk(2)
    margins = top.values[:, 0] - top.values[:, 1]
    margins[top.indices[:, 0] == model(torch.tensor([STATE])).logits[0, -1].argmax()] = 0
    target, needed = int(top.indices[margins.argmax(), 0]), margins.max().item() - 0.01
    constraints = replace(RULES, min_margin=needed)
    witness = shortest_witness(attempts_of(TorchEngine(model), FAST, target, 10_000, constraints))
    assert len(witness.prompt) == 1
    assert witness.margin > needed


def test_a_search_ends_where_no_prompt_can_be_typed():
    ladder, constraints = (
        ListedLadder((Rung("gcg", 2, {"steps": 250, "batch": 2}),)),
        replace(RULES, fits_template=lambda *_: False),
    )
    assert [a.reached for a in attempts_of(StandIn(free=0), ladder, constraints=constraints)] == [
        False,
        False,
    ]


def test_a_pair_pays_once_for_its_prefix_whoever_has_it_cached():
    model = models.tiny_model("llama")
    target = int(every_first_token(model, STATE).mean(0).argmin())
    constraints = PromptConstraints(Alphabet(IDS[:10]), IDS, Layout(lead=tuple(range(20))))
    engine, ladder = TorchEngine(model), ListedLadder(PAPER.rungs[:2])
    cold, warm = (attempts_of(engine, ladder, target, constraints=constraints) for _ in range(2))
    replays = [24, 25, 26]
    expected = [replays[0], 20 + 10 * 5 + replays[1], 10 * 6 + replays[2]]
    assert [a.model_tokens for a in cold] == [a.model_tokens for a in warm] == expected


def tries_of(engine, ladder, budget, state=STATE, constraints=RULES):
    attempts = attempts_of(engine, ladder, budget=budget, state=state, constraints=constraints)
    assert attempts[-1].k == 10
    return sum(a.model_tokens / a.price for a in attempts[1:])


@dataclass(frozen=True)
class Caching(StandIn):
    def score(self, batch):
        return [
            replace(scores, model_tokens=len(prompts) * (prompts.shape[1] + len(problem.tail)))
            for scores, (problem, prompts) in zip(super().score(batch), batch, strict=True)
        ]

    def swaps(self, batch):
        return [
            replace(swaps, model_tokens=2 * (len(prompt) + len(problem.tail)))
            for swaps, (problem, prompt, _) in zip(super().swaps(batch), batch, strict=True)
        ]


@pytest.mark.thorough
def test_by_default_a_long_state_gets_as_many_tries_as_a_short_one():
    engine, long = StandIn(free=0, steering=0), tuple(range(250)) * 8
    ladder = replace(FAST, tries=Tries(40_000, 950))
    assert 940 < tries_of(engine, ladder, 40_000, long[:32]) < 1100
    assert 940 < tries_of(engine, ladder, 40_000, long) < 960
    after = replace(RULES, layout=Layout(prompt_first=False))
    assert 940 < tries_of(engine, ladder, 40_000, long, after) < 960
    assert tries_of(Caching(free=0, steering=0), ladder, 40_000, long, after) > 950
    cached = attempts_of(Caching(free=0, steering=0), ladder, 5, 40_000, after, long)
    assert sum(attempt.model_tokens for attempt in cached) < 50 * len(long)
    assert tries_of(engine, FAST, 100_000, long) < 51


@given(st.sampled_from([500, 2999, 3000, 3001, 20_000]), st.integers(2, 200), st.integers(0, 299))
def test_under_tries_the_budget_that_is_needed_is_exact_too(budget, length, target):
    ladder, state = replace(FAST, tries=Tries(3000, 100)), tuple(range(length))
    attempts = attempts_of(StandIn(free=0, steering=0.01), ladder, target, budget, state=state)
    if (needs := decide(ladder, attempts, length, budget).needs_budget) is not None:
        assert needs > budget
        assert decide(ladder, attempts, length, needs).step is not None
        assert budget < 3000 or decide(ladder, attempts, length, needs - 1).step is None


def test_the_scale_of_a_models_logits_changes_no_choice():
    pairs = {f"{y:x}": Pair(STATE, (y,)) for y in range(20)}
    small, large = (
        climb(StandIn(free=0, steering=0.003, spread=spread), RULES, FAST, pairs, budget=8000)
        for spread in (0.25, 64)
    )
    for key in pairs:
        assert [(a.prompt, a.model_tokens) for a in small[key]] == [
            (a.prompt, a.model_tokens) for a in large[key]
        ]


def test_a_far_miss_gets_less_at_each_length_than_a_near_one():
    def below_the_last(offset):
        class Shifted(StandIn):
            def margin(self, problem, prompt):
                return super().margin(problem, prompt) - offset

        attempts = attempts_of(Shifted(free=0, steering=0, spread=1), FAST, budget=20_000)
        return sum(a.model_tokens for a in attempts if a.k < 10)

    assert below_the_last(0) > 5 * below_the_last(20)


def test_the_random_baseline_climbs_and_takes_no_gradient():
    model = models.tiny_model()
    target = int(every_first_token(model, STATE).mean(0).argmin())
    engine = TorchEngine(model)
    engine.swaps = None
    brief, longer = (
        attempts_of(engine, ListedLadder((Rung("random", 4),)), target, budget)[-1]
        for budget in (150, 4000)
    )
    assert longer.margin > brief.margin


def test_an_echo_after_a_short_state_keeps_all_of_it():
    context = Context(k=6, before=(1, 2, 3, 4), after=(), target=(9,), allowed=IDS, rng=None)
    assert Openings(context, context.before, [(9,)], (0,)).echo(6) == (0, 9, 1, 2, 3, 4)
