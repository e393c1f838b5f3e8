"""What a tensor-parallel group must do beyond the contract. One group serves, as starting is slow."""

import os
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import core_model_loading

from sweeper.core.engine import EngineFailed, OutOfMemory
from sweeper.engines.families import decoder_layers
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.pretrained import inspect_model
from sweeper.model.source import ModelSource
from tests.integration.engines.support import (
    loader,
    mixed_batch,
    one_hot_gradient,
    overlook_hooks,
    skip_if_older,
    two_ranks,
)
from tests.support import models

pytestmark = pytest.mark.thorough


class Rank:
    """Stands for a rank's engine, and can be told to load another or to misbehave."""

    def __init__(self, group, device):
        self._group, self._device = group, device
        self._engine = TorchEngine(models.tiny_model("llama").to(device))

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def load(self, folder):
        self._engine = loader(folder).shard(self._group, self._device)

    def numbers_read(self, folder):
        """How many of the weights' numbers this rank takes from the files."""
        sizes, spawn = [], core_model_loading.spawn_materialize

        class Watched:
            def __init__(self, in_file):
                self.in_file = in_file

            def __getattr__(self, name):
                return getattr(self.in_file, name)

            def __getitem__(self, index):
                sizes.append((part := self.in_file[index]).numel())
                return part

        def watching(pool, in_file, *rest, **options):
            return spawn(pool, Watched(in_file), *rest, **options)

        with patch.object(core_model_loading, "spawn_materialize", watching):
            self.load(folder)
        return sum(sizes)

    def run_out_of_memory(self, rank, backward):
        def fail(*_):
            hook.remove()
            raise torch.OutOfMemoryError("planted")

        overlook_hooks(pytest.MonkeyPatch())  # or this rank alone would try the hook out
        layer = decoder_layers(self._engine.model)[0].mlp.up_proj
        if rank == self._group.rank and backward:
            hook = layer.register_forward_hook(lambda _, __, out: out.register_hook(fail) and None)
        elif rank == self._group.rank:
            hook = layer.register_forward_hook(fail)

    def pid(self):
        return os.getpid()


@pytest.fixture(scope="module")
def group():
    engine = two_ranks(Rank, apart=True)
    yield engine
    engine.close()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("llama"), "llama")


def losses(engine):
    return np.concatenate([scores.loss for scores in engine.score(mixed_batch())])


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_each_family_is_split_rightly_or_not_at_all(group, name, tmp_path):
    folder, whole = models.save_tiny(tmp_path, name), models.tiny_model(name)
    if name == "qwen3_vl":
        skip_if_older("it may have no plan")
    by_layers = name in ("falcon-7b", "gpt_oss")
    assert inspect_model(ModelSource(folder)).shape.divides(2) != by_layers
    if by_layers:
        return
    group.ask_each("load", folder)
    assert losses(group) == pytest.approx(losses(TorchEngine(whole)), abs=1e-3)
    points = [(problem, prompts[0]) for problem, prompts in mixed_batch()]
    expected = torch.cat([one_hot_gradient(whole, p, prompt.tolist()) for p, prompt in points])
    for gradient in group.ask_each("token_gradients", points):
        torch.testing.assert_close(torch.from_numpy(gradient), expected, atol=1e-3, rtol=1e-3)


def test_each_rank_reads_only_its_shard(group, llama):
    whole = sum(weight.numel() for weight in models.tiny_model("llama").parameters())
    for read in group.ask_each("numbers_read", llama):
        assert 0.5 * whole <= read <= 0.52 * whole


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_ranks_agree_that_one_is_out_of_memory_and_go_on(group, llama, rank, backward):
    group.ask_each("load", llama)
    before, (problem, prompts) = losses(group), mixed_batch()[0]
    group.ask_each("run_out_of_memory", rank, backward)
    with pytest.raises(OutOfMemory):
        group.swaps([(problem, prompts[0], 3)])
    assert losses(group) == pytest.approx(before, abs=1e-4)


def test_the_ranks_end_with_a_replica_that_is_killed():
    program = (
        "from tests.integration.engines.test_tensor_parallel import Rank, two_ranks\n"
        "group = two_ranks(Rank)\n"
        "print(*group.ask_each('pid'), flush=True)\n"
        "input()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as replica:
        assert len(replica.stdout.readline().split()) == 2
        replica.kill()
        replica.communicate(timeout=20)  # the ranks hold its stderr open for as long as they live


def test_a_rank_that_dies_is_named_and_takes_the_other_with_it(group):
    first, second = group.ask_each("pid")
    os.kill(second, signal.SIGKILL)
    with pytest.raises(EngineFailed):
        losses(group)
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)
