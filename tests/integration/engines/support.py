"""Batches, and their answers from plain transformers one sequence at a time."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version

from sweeper.core.problem import Alphabet, Problem
from sweeper.engines import routes
from sweeper.engines.families import decoder_layers
from sweeper.engines.packed import compilation, onednn
from sweeper.engines.tensor_parallel.engine import TensorParallelEngine
from sweeper.model.loading import EngineLoader
from sweeper.model.pretrained import inspect_model
from sweeper.model.source import ModelSource
from tests.support import models

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ALPHABET = Alphabet(np.arange(models.TOKENS))


def skip_if_older(why):
    """`make gpu-check` takes releases of transformers that the rest of the tests do not."""
    if Version(transformers.__version__) < Version("5.25"):
        pytest.skip(f"transformers {transformers.__version__}: {why}")


def loader(folder, engine="torch", group=1, dtype="float32"):
    return EngineLoader(inspect_model(ModelSource(folder)), dtype, engine, DEVICE, group, 50)


def two_ranks(load, apart=False):
    """On a GPU they share a card, unless they are to be apart and there is a second."""
    cards = [0, int(apart and torch.cuda.device_count() > 1)] if DEVICE == "cuda" else [None] * 2
    return TensorParallelEngine(partial(unfused, load), cards)


def split_by_layers(model, first, second):
    """The last layer and the output layer go to the second device, as accelerate would put them."""
    late = (decoder_layers(model)[-1], model.get_output_embeddings())
    names = {module: name for name, module in model.named_modules()}
    parts = [*model.base_model.children(), *decoder_layers(model), model.get_output_embeddings()]
    parts.remove(decoder_layers(model))
    places = {names[part]: second if part in late else first for part in parts}
    return pytest.importorskip("accelerate").dispatch_model(
        model, places, main_device=first, force_hooks=True
    )


def unfused(load, *arguments):
    compilation.DEVICES.clear()
    return load(*arguments)


def fuse(patch):
    """On a CPU the steps are traced as for a GPU, but no kernels are built, which takes minutes."""
    patch.setattr(compilation, "DEVICES", {DEVICE})
    patch.setattr(compilation.log, "warning", lambda *why: pytest.fail(str(why)))
    if DEVICE == "cpu":
        patch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


def use_onednn(patch):
    """On any maker's processor, and for tiny weights too."""
    if DEVICE != "cpu" or not torch.backends.mkldnn.is_available():
        pytest.skip("it needs a run on the CPU, and a torch with oneDNN")
    patch.setattr(onednn, "USES_ONEDNN", True)
    patch.setattr(onednn, "LEAST_WEIGHTS", 0)


def overlook_hooks(patch):
    """So that a test's hook can watch the passes of a model that has none."""
    patch.setattr(routes, "find_hooks", lambda _: [])


def mixed_batch(seed=0):
    rng = np.random.default_rng(seed)
    batch = []
    for before, k, after, target in [
        (0, 1, 3, 1),
        (0, 4, 22, 1),
        (5, 2, 9, 3),
        (7, 3, 0, 1),
        (2, 2, 0, 2),
        (0, 3, 8, 2),
    ]:
        parts = (tuple(rng.integers(300, size=size).tolist()) for size in (before, after, target))
        prompts = np.tile(rng.integers(300, size=k), (5, 1))  # alike, so beginnings are shared
        prompts[np.arange(4), rng.integers(k, size=4)] = rng.integers(300, size=4)
        batch.append((Problem(*parts, ALPHABET), prompts))
    return batch


def plainly(model, problem, prompt):
    """Loss, margin, rank and the first position's top token."""
    ids = [*problem.before, *prompt, *problem.after, *problem.target[:-1]]
    logits = model(torch.tensor([ids])).logits[0, -len(problem.target) :]
    losses, margins, ranks = [], [], []
    for row, token in zip(logits, problem.target, strict=True):
        losses.append(-row.log_softmax(0)[token].item())
        margins.append((row[token] - torch.cat([row[:token], row[token + 1 :]]).max()).item())
        ranks.append(int((row > row[token]).sum()))
    return np.mean(losses), min(margins), max(ranks), int(logits[0].argmax())


def one_hot_gradient(model, problem, prompt):
    ids, embedding = torch.tensor([problem.sequences(prompt)[0]]), model.get_input_embeddings()
    table = embedding(torch.arange(models.TOKENS))
    one_hot = torch.nn.functional.one_hot(ids, models.TOKENS).float().requires_grad_()
    with embedding.register_forward_hook(
        lambda _, __, out: one_hot @ table if out.ndim == 3 else out
    ):
        logits = model(ids).logits[0, -len(problem.target) :]
    torch.nn.functional.cross_entropy(logits, torch.tensor(problem.target)).backward()
    return one_hot.grad[0, len(problem.before) :][: len(prompt)]
