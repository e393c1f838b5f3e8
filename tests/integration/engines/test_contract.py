"""What every engine must do, checked against plain transformers one sequence at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sweeper.core.engine import Limit
from sweeper.core.goal import Goal
from sweeper.core.problem import Alphabet, Problem
from sweeper.engines.torch_engine import TorchEngine
from tests.integration.engines import goals
from tests.integration.engines.support import (
    ALPHABET,
    DEVICE,
    fuse,
    loader,
    mixed_batch,
    one_hot_gradient,
    plainly,
    skip_if_older,
    split_by_layers,
    two_ranks,
    use_onednn,
)
from tests.support import models

TOLERANCE = 1e-4 if DEVICE == "cpu" else 1e-3
QUICK = [("fast", "gpt2"), ("fast", "llama"), ("fast", "falcon-7b"), ("general", "gpt_oss")]
OTHERS = [
    *(("fast", name) for name in ("neox", "gemma2", "mixtral")),
    ("general", "llama"),
    *(("layers", name) for name in ("llama", "falcon-7b") if DEVICE == "cuda"),
    *(("fused", name) for name in ("llama", "gemma2")),
    *(("onednn", name) for name in ("gpt2", "llama", "falcon-40b")),
    *(("ranks", name) for name in ("llama", "qwen2", "falcon-40b")),
]
CASES = [
    *QUICK,
    *(pytest.param(case, marks=pytest.mark.thorough) for case in OTHERS),
    pytest.param(("vllm", "llama"), marks=pytest.mark.vllm),
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def subject(request, tmp_path_factory):
    path, name = request.param
    reference, tolerance = models.tiny_model(name), TOLERANCE
    request.addfinalizer((patch := pytest.MonkeyPatch()).undo)
    if path == "fused":
        fuse(patch)
    if path == "onednn":
        use_onednn(patch)
    if path in ("fast", "fused", "onednn", "general"):
        engine = TorchEngine(models.tiny_model(name).to(DEVICE), fast_path=path != "general")
        if (
            path != "general"
            and name.startswith(("falcon", "gemma2"))
            and not engine.uses_fast_path
        ):
            skip_if_older("this family takes the general path")
        assert engine.uses_fast_path == (path != "general")
    elif path == "layers":  # a host with one card has both parts on it
        last_card = torch.cuda.device_count() - 1
        engine = TorchEngine(split_by_layers(models.tiny_model(name), 0, last_card))
    elif path == "ranks":
        engine = two_ranks(loader(models.save_tiny(tmp_path_factory.mktemp(name), name)).shard)
        whole = sum(weight.nbytes for weight in reference.parameters())
        assert max(engine.ask_each("weight_bytes")) <= 0.6 * whole
        assert engine.ask_each("uses_fast_path") == [TorchEngine(reference).uses_fast_path] * 2
    else:
        pytest.importorskip("vllm", reason="vLLM is not installed: make test-release")
        engine, _ = loader(models.save_tiny(tmp_path_factory.mktemp("vllm"), name), "vllm")()
        patch.setattr(engine, "score", engine.score_bulk)
        tolerance = 1e-3
    yield engine, reference, tolerance
    engine.close()
    assert path != "fused" or torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_packed_scores_equal_one_at_a_time_scores(subject):
    engine, model, tolerance = subject
    batch = mixed_batch()
    # Random targets are never on top, so each problem comes again with one that is.
    for problem, prompts in list(batch):
        leader = plainly(model, problem, prompts[0].tolist())[3]
        batch.append((replace(problem, target=(leader,)), prompts))
    answers = engine.score(batch)
    assert all(scores.on_top[0] for scores in answers[len(batch) // 2 :])
    for (problem, prompts), scores in zip(batch, answers, strict=True):
        loss, margin, _, leader = np.array([plainly(model, problem, p) for p in prompts.tolist()]).T
        assert scores.loss == pytest.approx(loss, abs=tolerance)
        assert scores.margin == pytest.approx(margin, abs=tolerance)
        assert scores.leader.tolist() == leader.tolist()


@pytest.mark.parametrize("method", ["write", "write_alone"])
def test_writing_is_greedy_decoding_up_to_an_end(subject, method):
    engine, model, _ = subject
    batch = [(replace(p, goal=Goal(judge="a:b", tokens=6)), u[:2]) for p, u in mixed_batch()]
    inputs = [[*p.before, *prompt, *p.after] for p, u in batch for prompt in u.tolist()]
    free = [tuple(goals.greedy(model, ids, 6)) for ids in inputs]
    limit = Limit(6, (free[0][2:3], free[-1][1:3]))
    answers = getattr(engine, method)([(problem, prompts, limit) for problem, prompts in batch])
    said = [tokens for written in answers for tokens in written.said]
    assert said == list(map(limit.cut, free))
    assert (len(said[0]) <= 3, len(said[-1]) <= 3, max(map(len, said))) == (True, True, 6)
    assert sum(written.model_tokens for written in answers) == sum(map(len, inputs + said))


def test_choices_are_compared_by_their_whole_probability(subject):
    engine, model, tolerance = subject
    for rivals in (((8,), (9,)), ((7, 3), (9, 9, 4))):
        problem = Problem((5,), (6,), (7,), ALPHABET, goal=Goal(has_choices=True), rivals=rivals)
        (scores,) = engine.score([(problem, np.array([[20], [21]]))])
        for prompt, margin in zip((20, 21), scores.margin, strict=True):
            ours, *theirs = (
                goals.log_probability(model, [5, prompt, 6], ids, 1) for ids in ((7,), *rivals)
            )
            assert margin == pytest.approx(float(ours - max(theirs)), abs=2 * tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "fast_path"),
    [
        *((name, True) for name in models.WITH_FAST_PATH),
        *((name, False) for name in models.ARCHITECTURES),
    ],
)
def test_every_family_scores_decodes_replays_and_differentiates(name, fast_path):
    """What does not depend on the family is tested on a few."""
    engine = TorchEngine(models.tiny_model(name).to(DEVICE), fast_path=fast_path)
    if fast_path and not engine.uses_fast_path:
        skip_if_older("this family takes the general path")
    assert engine.uses_fast_path == fast_path
    subject = engine, models.tiny_model(name), TOLERANCE
    test_packed_scores_equal_one_at_a_time_scores(subject)
    test_gradient_equals_autograd_through_a_one_hot_input(subject)
    test_activations_equal_plain_hidden_states(subject)
    if not fast_path:  # these never take it
        test_other_goals_are_met_where_their_definitions_say(subject)
        test_replays_equal_plain_passes(subject)
        test_neighbours_are_nearest_by_cosine(subject)


def test_tokens_scored_beside_the_target_equal_their_own_scores(subject):
    engine, model, tolerance = subject
    plain, (problem, prompts), (other, its_prompts) = mixed_batch()[:3]
    tokens = (plainly(model, problem, prompts[0].tolist())[3], 5, 9)
    batch = [
        plain,
        (replace(problem, beside=tokens), prompts),
        (replace(other, beside=(7,)), its_prompts),
    ]
    none, three, one = engine.score(batch)
    assert (none.beside, one.beside.shape) == (None, (len(its_prompts), 2, 1))
    for column, token in enumerate(tokens):
        alone = [plainly(model, replace(problem, target=(token,)), p)[:2] for p in prompts.tolist()]
        assert three.beside[:, :, column] == pytest.approx(np.array(alone), abs=tolerance)


def test_only_the_greedy_continuation_is_on_top(subject):
    engine, model, _ = subject
    ids = [7, 8, 20, 21, 22]
    for _ in range(3):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    greedy = tuple(ids[5:])
    second = int(model(torch.tensor([ids[:5]])).logits[0, -1].topk(2).indices[1])
    targets = [greedy[:1], greedy, (second,), (*greedy[:2], (greedy[2] + 1) % 300)]
    batch = [
        (Problem((), (20, 21, 22), target, ALPHABET), np.array([[7, 8]])) for target in targets
    ]
    assert [bool(scores.on_top[0]) for scores in engine.score(batch)] == [True, True, False, False]


def test_other_goals_are_met_where_their_definitions_say(subject):
    engine, model, _ = subject
    plain, prompts = mixed_batch()[2]
    said = goals.greedy(model, [*plain.before, *prompts[0].tolist(), *plain.after], 3)
    for goal, target in ((Goal(avoid=True), said[:2]), (Goal(within=1), said[1:])):
        problem = replace(plain, target=tuple(target), others=((9, 9),), goal=goal)
        (scores,) = (engine.decode if goal.within else engine.score)([(problem, prompts[:3])])
        met = [goals.is_met(model, problem, prompt) for prompt in prompts[:3].tolist()]
        assert (scores.margin > 0).tolist() == met
        assert met[0] != goal.avoid


def test_replays_equal_plain_passes(subject):
    engine, model, tolerance = subject
    batch = [
        (problem, tuple(p))
        for problem, prompts in mixed_batch()
        for p in [*prompts[:2].tolist(), []]
    ]
    for (problem, prompt), replay in zip(batch, engine.replay(batch), strict=True):
        expected = plainly(model, problem, prompt)[:3]
        assert (replay.loss, replay.margin, replay.rank) == pytest.approx(expected, abs=tolerance)
        assert replay.model_tokens == problem.length(len(prompt))


def test_gradient_equals_autograd_through_a_one_hot_input(subject):
    engine, model, _ = subject
    batch = [(problem, prompts[0]) for problem, prompts in mixed_batch()]
    expected = [one_hot_gradient(model, problem, prompt.tolist()) for problem, prompt in batch]
    if isinstance(engine, TorchEngine):
        gradients = [engine.token_gradients(batch)]
    else:
        gradients = engine.ask_each("token_gradients", batch)
    for gradient in gradients:
        torch.testing.assert_close(
            torch.from_numpy(gradient), torch.cat(expected), atol=2e-4, rtol=1e-3
        )
    for swaps, gradient in zip(engine.swaps([(*item, 3) for item in batch]), expected, strict=True):
        assert swaps.tokens.tolist() == gradient.topk(3, largest=False).indices.tolist()


def test_swaps_and_neighbours_keep_to_what_is_permitted(subject):
    engine, _, _ = subject
    problem = Problem((), (20, 21), (5,), Alphabet(np.array([3, 5, 8, 13])), banned=(5,))
    (swaps,) = engine.swaps([(problem, np.array([3, 8]), 128)])
    assert [sorted(row) for row in [*swaps.tokens, *swaps.near_target]] == [[3, 8, 13]] * 4
    assert swaps.model_tokens == 2 * 4
    assert sorted(engine.neighbours([(problem, 8, 10)])[0]) == [3, 13]


def test_activations_equal_plain_hidden_states(subject):
    engine, model, _ = subject
    ids = np.array([[1, 7], [1, 9], [30, 9], [4, 4], [1, 7]])
    hidden = torch.stack(model(torch.tensor(ids), output_hidden_states=True).hidden_states[:2], 2)
    expected = torch.nn.functional.layer_norm(hidden, hidden.shape[-1:]).numpy()
    first, second = engine.activations([(ids[:2],), (ids[2:],)])
    assert np.concatenate([first, second])[:, :, :2] == pytest.approx(expected, abs=1e-3)


def test_a_shortlist_keeps_to_what_is_permitted_and_untried(subject):
    engine, _, _ = subject
    bank = np.float16([[[1], [2], [3], [-1], [0.5]]])
    problem = Problem((), (20, 21), (5,), Alphabet(np.array([3, 5, 8, 13, 21]), bank), banned=(5,))
    request = problem, np.array([[3], [13]]), np.float32([1, -1]), 9
    assert [tokens.tolist() for tokens in engine.shortlist([request])[0]] == [[8, 21]]


def test_neighbours_are_nearest_by_cosine(subject):
    engine, model, _ = subject
    table = model.get_input_embeddings().weight
    centred = table - table.mean(dim=0)
    batch = [(Problem((), (20,), (5,), ALPHABET), *request) for request in ((7, 4), (290, 2))]
    for (_, token, count), neighbours in zip(batch, engine.neighbours(batch), strict=True):
        nearest = torch.cosine_similarity(centred, centred[token]).topk(1 + count).indices[1:]
        assert neighbours.tolist() == nearest.tolist()
