"""Real vLLM and torch on one copy of the weights, alone and tensor-parallel."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks import vllm_engine
from sweeper.core.engine import OutOfMemory
from sweeper.core.errors import InputError
from sweeper.core.goal import Goal
from sweeper.engines.torch_engine import TorchEngine
from sweeper.engines.vllm.engine import VllmEngine
from sweeper.model.pretrained import load_model
from tests.integration.engines import goals
from tests.integration.engines.support import (
    DEVICE,
    loader,
    mixed_batch,
    one_hot_gradient,
    two_ranks,
)
from tests.support import models

pytestmark = pytest.mark.vllm
vllm = pytest.importorskip("vllm", reason="vLLM is not installed: make test-release")

ALONE = ["llama", "qwen2", "qwen3", "mistral", "falcon-7b", "falcon-40b", "gpt2", "neox"]
SHARDED = ["llama", "qwen2", "mistral", "falcon-40b", "gpt2", "neox"]
WITHOUT_WINDOW = {"use_sliding_window": False, "layer_types": None}


class Watched:
    """An engine that can say what vLLM was asked, and what torch holds beside it."""

    def __init__(self, load, *arguments):
        self.engine, self.sequences = load(*arguments), 0
        generate = self.engine.llm.generate

        def counting(inputs, *rest, **options):
            self.sequences += len(inputs)
            return generate(inputs, *rest, **options)

        self.engine.llm.generate = counting

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def ask_each(self, name, *arguments):
        answer = getattr(self, name)
        return [answer(*arguments) if callable(answer) else answer]

    def run_out_of_memory(self, rank):
        """Once, after a pass's last sum."""

        def fail(*_):
            del self.engine._judge
            raise torch.OutOfMemoryError("planted")

        if self.engine.group.rank == rank:
            self.engine._judge = fail

    def unshared_matrices(self):
        (storages,) = self.engine.llm.apply_model(
            lambda model: {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        )
        return [
            name
            for name, weight in self.engine.model.named_parameters()
            if weight.ndim > 1 and weight.untyped_storage().data_ptr() not in storages
        ]


def start(folder, ranks=1, dtype="float32"):
    load = loader(folder, "vllm", ranks, dtype)
    if ranks == 1:
        return Watched(lambda: load()[0])
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("vLLM needs a card for each rank")
    return two_ranks(partial(Watched, load.load_vllm), apart=True)


def next_token_batch():
    return [(replace(p, target=p.target[:1]), prompts) for p, prompts in mixed_batch()]


def assert_same_scores(answers, expected):
    for scores, plain in zip(answers, expected, strict=True):
        assert scores.loss == pytest.approx(plain.loss, abs=1e-3)
        assert scores.margin == pytest.approx(plain.margin, abs=1e-3)
        assert scores.leader.tolist() == plain.leader.tolist()
        assert (scores.matched, scores.said, scores.leads) == (
            plain.matched,
            plain.said,
            plain.leads,
        )
        assert (scores.beside is None) == (plain.beside is None)
        if plain.beside is not None:
            assert scores.beside == pytest.approx(plain.beside, abs=1e-3)


@pytest.mark.parametrize(("name", "ranks"), [*((n, 1) for n in ALONE), *((n, 2) for n in SHARDED)])
def test_one_copy_gives_the_logits_and_gradients_of_transformers(name, ranks, tmp_path, request):
    changes = WITHOUT_WINDOW if name.startswith("qwen") else {}
    engine = start(models.save_tiny(tmp_path, name, **changes), ranks)
    model = models.tiny_model(name, **changes)
    request.addfinalizer(engine.close)
    assert engine.ask_each("unshared_matrices") == [[]] * ranks
    batch, plain = next_token_batch(), TorchEngine(model, fast_path=False)
    assert_same_scores(engine.score(mixed_batch()), plain.score(mixed_batch()))
    assert engine.ask_each("sequences") == [0] * ranks
    assert_same_scores(engine.score_bulk(batch), plain.score(batch))
    assert engine.ask_each("sequences") == [30] * ranks
    points = [(problem, prompts[0]) for problem, prompts in mixed_batch()]
    expected = torch.cat([one_hot_gradient(model, p, prompt.tolist()) for p, prompt in points])
    for gradient in engine.ask_each("token_gradients", points):
        torch.testing.assert_close(torch.from_numpy(gradient), expected, atol=1e-3, rtol=1e-3)
    alone = [(problem, tuple(prompt.tolist())) for problem, prompt in points]
    margins = [[replay.margin for replay in e.replay_alone(alone)] for e in (engine, plain)]
    assert margins[0] == pytest.approx(margins[1], abs=1e-3)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_one_copy_serves_where_vllm_runs_transformers_own_code(
    name, tmp_path, request, monkeypatch
):
    """From 0.35, it has no code of its own for these."""
    monkeypatch.setattr("vllm.LLM", partial(vllm.LLM, model_impl="transformers"))
    test_one_copy_gives_the_logits_and_gradients_of_transformers(name, 1, tmp_path, request)


def test_ranks_go_on_when_one_runs_out_of_memory_just_before_vllm_is_called(tmp_path, request):
    engine = start(models.save_tiny(tmp_path, "llama"), ranks=2)
    request.addfinalizer(engine.close)
    batch = mixed_batch()[2:4]  # for torch, and then for vLLM
    engine.ask_each("run_out_of_memory", 1)
    with pytest.raises(OutOfMemory):
        engine.score_bulk(batch)
    assert_same_scores(
        engine.score_bulk(batch), TorchEngine(models.tiny_model("llama")).score(batch)
    )


def test_inputs_that_change_the_rotations_are_refused(tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    folder = models.save_tiny(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=40
    )
    with pytest.raises(InputError, match="rotations change"):
        start(folder)


def test_a_family_that_cannot_share_gets_a_second_copy(tmp_path, request):
    engine = start(models.save_tiny(tmp_path, "olmo2"))
    request.addfinalizer(engine.close)
    assert engine.unshared_matrices()
    plain = TorchEngine(models.tiny_model("olmo2"))
    assert_same_scores(engine.score_bulk(next_token_batch()), plain.score(next_token_batch()))


@pytest.mark.parametrize("name", ["llama", "falcon-40b"])
def test_in_half_precision_the_shared_model_is_the_loaded_one_bit_for_bit(name, tmp_path, request):
    engine = start(folder := models.save_tiny(tmp_path, name), dtype="bfloat16")
    request.addfinalizer(engine.close)
    loaded = load_model(loader(folder).facts.source, "bfloat16").to(DEVICE)
    ids = torch.arange(40, device=DEVICE)[None]
    assert torch.equal(engine.model(ids).logits, loaded(ids).logits)
    margins = np.concatenate([scores.margin for scores in engine.score_bulk(next_token_batch())])
    assert (margins * 64 % 1 > 0.01).mean() > 0.8  # finer than bfloat16's own steps


def test_the_benchmark_counts_a_second_copy(tmp_path, monkeypatch, capsys):
    for name in ("llama", "olmo2"):
        options = ["--prompts", "2", "--free-tokens", "2", "--rounds", "1"]
        monkeypatch.setattr(
            "sys.argv", ["", "--model", models.save_tiny(tmp_path / name, name), *options]
        )
        vllm_engine.main()
    copies = re.findall(r"holds the weights (\S+) times", capsys.readouterr().out)
    assert list(map(float, copies)) == pytest.approx([1, 2], abs=0.03)


class TestLlama:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        engine = start(models.save_tiny(tmp_path_factory.mktemp("llama"), "llama"))
        yield engine
        engine.close()

    @pytest.fixture(scope="class")
    @classmethod
    def plain(cls):
        return TorchEngine(models.tiny_model("llama"))

    @pytest.mark.parametrize(
        "goal", [Goal(), Goal(avoid=True), Goal(probability=0.3), Goal(distance=0.5)], ids=repr
    )
    def test_all_of_a_states_targets_are_scored_in_one_request(self, engine, plain, goal):
        batch = []
        for problem, prompts in next_token_batch():
            ids = (*problem.before, *prompts[0].tolist(), *problem.after)
            first, second, *rest = plain.likeliest([(ids, 75)])[0][0].tolist()
            weights = (0.5, 0.5) if goal.distance else ()
            batch.append(
                (
                    replace(problem, goal=goal, target=(first,), others=((9,),), weights=weights),
                    prompts,
                )
            )
            if goal.is_plain:
                batch.append((replace(problem, beside=(first, second, *rest)), prompts))
        before = engine.sequences
        answers, expected = engine.score_bulk(batch), plain.score(batch)
        assert_same_scores(answers, expected)
        assert engine.sequences - before == 5 * len(batch)
        charges = [
            [(s.model_tokens, s.prefix_tokens) for s in side] for side in (answers, expected)
        ]
        assert charges[0] == charges[1]

    @pytest.mark.parametrize("avoid", [False, True])
    def test_it_decodes_as_transformers_does(self, engine, plain, avoid):
        batch = []
        for problem, prompts in mixed_batch():
            ids = [*problem.before, *prompts[0].tolist(), *problem.after]
            said, goal = (
                goals.greedy(plain.model, ids, 4),
                Goal(within=2, avoid=avoid, stop_ids=(7,)),
            )
            batch.append(
                (replace(problem, target=tuple(said[2:]), others=((9,),), goal=goal), prompts)
            )
        before, expected = engine.sequences, plain.decode(batch)
        assert_same_scores(engine.decode(batch), expected)
        hits = sum(scores.on_top.sum() for scores in expected)
        assert 0 < hits < 30
        assert engine.sequences - before == 30 + hits

    def test_it_goes_on_after_running_out_of_memory(self, engine, plain):
        def run_out(*_):
            hook.remove()
            raise torch.OutOfMemoryError("planted")

        (hook,) = engine.llm.apply_model(
            lambda model: model.model.layers[-1].register_forward_pre_hook(run_out)
        )
        with pytest.raises(OutOfMemory):
            engine.score_bulk(next_token_batch())
        assert_same_scores(engine.score_bulk(next_token_batch()), plain.score(next_token_batch()))

    def test_a_model_that_the_two_run_differently_is_refused(self, engine):
        other = models.tiny_model("llama", hidden_act="relu").to(DEVICE)
        with pytest.raises(InputError, match=r"differ on this model.*--engine torch"):
            VllmEngine(engine.llm, other, engine.group)
