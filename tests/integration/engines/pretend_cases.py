"""The contract on pretend devices. `test_pretend_devices.py` runs it in a process of its own."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from sweeper.core.runner import Runner
from sweeper.core.task import Call
from sweeper.engines import embeddings, torch_engine
from sweeper.engines.devices import upload
from sweeper.engines.packed import attention
from sweeper.engines.torch_engine import TorchEngine
from tests.integration.engines.pretend_devices import HOST, PretendDevices, transfers
from tests.integration.engines.support import mixed_batch, split_by_layers
from tests.integration.engines.test_contract import *  # noqa: F403
from tests.support import models

del test_every_family_scores_decodes_replays_and_differentiates  # noqa: F821


@pytest.fixture(scope="module", autouse=True)
def devices():
    def by_way_of_the_host(*values, device=None, **options):
        return made(*values, **options).to(device)

    made, no_cache = torch.tensor, patch("accelerate.utils.modeling.clear_device_cache")
    with PretendDevices(), no_cache, patch("torch.tensor", by_way_of_the_host):
        yield


def placed(name, cards):
    model = models.tiny_model(name)
    return model.to("sim:0") if cards == 1 else split_by_layers(model, "sim:0", "sim:1")


@pytest.fixture(
    scope="module",
    params=[
        ("llama", 1, True),
        ("gemma2", 1, True),
        ("neox", 1, False),
        ("llama", 2, True),
        ("llama", 2, False),
    ],
    ids=str,
)
def subject(request, devices):
    name, cards, fast_path = request.param
    engine = TorchEngine(placed(name, cards), fast_path=fast_path)
    assert (engine.uses_fast_path, engine.batches_in_flight) == (fast_path, cards + 1)
    return engine, models.tiny_model(name), 1e-4


def ask_everything(engine):
    batch = mixed_batch()
    list(engine.score(batch))
    list(engine.swaps([(problem, prompts[0], 4) for problem, prompts in batch]))
    list(engine.replay([(problem, tuple(prompts[0])) for problem, prompts in batch]))


@pytest.mark.parametrize("cards", [1, 2])
@pytest.mark.parametrize("name", ["llama", "qwen3", "falcon-7b"])
def test_a_batch_makes_one_transfer_to_the_host(name, cards):
    engine, batch = TorchEngine(placed(name, cards)), mixed_batch()
    for method, requests in (
        (engine.score, batch),
        (engine.swaps, [(problem, prompts[0], 4) for problem, prompts in batch]),
        (engine.neighbours, [(problem, int(prompts[0, 0]), 4) for problem, prompts in batch]),
    ):
        transfers.clear()
        list(method(requests))
        assert transfers.total() == 1, transfers


def test_a_batch_of_replays_does_not_wait_for_the_card_until_it_is_read():
    engine, batch = TorchEngine(placed("llama", 1)), mixed_batch()
    transfers.clear()
    engine.replay([(problem, tuple(prompts[0])) for problem, prompts in batch])
    assert transfers.total() == 2, transfers  # the verdicts, and the sizes of the logits


@pytest.mark.parametrize("module", [attention, torch_engine, embeddings])
def test_a_planted_misplacement_is_caught(module, monkeypatch):
    engine = TorchEngine(placed("llama", 2))
    ask_everything(engine)
    monkeypatch.setattr(module, "upload", lambda values, _: upload(values, HOST).to("sim:1"))
    with pytest.raises(RuntimeError, match="several devices"):
        ask_everything(engine)


def test_a_split_by_layers_has_a_batch_for_each_card_before_any_is_read():
    engine, (problem, _) = TorchEngine(placed("llama", 2)), mixed_batch()[0]
    prompts, launched, score = np.arange(300)[:, None], [], engine.score
    expected = score([(problem, prompts)])[0].loss
    engine.score = lambda batch: launched.append(batch) or score(batch)

    def work():
        return (yield Call.score(problem, prompts))

    runner = Runner(engine, batch_tokens=200)
    runner.add("only", work())
    runner.run_batch()
    assert len(launched) == 3
    while len(runner):
        runner.run_batch()
    assert runner.take_outcomes()[0].value.loss == pytest.approx(expected, abs=1e-4)
