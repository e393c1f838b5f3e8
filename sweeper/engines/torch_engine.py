"""Scores, gradients and replays on a transformers model."""

import gc
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.core.engine import ROUNDING, Later, OutOfMemory, Replay, Scores, Swaps
from sweeper.core.problem import Floats, Ids, Problem, Tokens
from sweeper.engines.continuing import continued, steps_of
from sweeper.engines.devices import Lanes, download, upload
from sweeper.engines.embeddings import Embeddings
from sweeper.engines.families import stable_positions
from sweeper.engines.group import Group
from sweeper.engines.judging import Judge
from sweeper.engines.packed import PackedModel, packed_model
from sweeper.engines.passes import Pass, padded_pass
from sweeper.engines.replays import last_logits, replayed

BATCH_TOKENS = {"cpu": 768, "cuda": 8192}
LEAST_BATCH_TOKENS = {"cpu": 0, "cuda": 1024}

P = ParamSpec("P")
T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, cuBLAS and the CUDA runtime have no error type for it.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and bool(re.search("can't allocate memory|ALLOC_FAILED|out of memory", str(error)))
    )


def _reports_out_of_memory(
    method: Callable[Concatenate["TorchEngine", P], T],
) -> Callable[Concatenate["TorchEngine", P], T]:
    def guarded(engine: "TorchEngine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        answers = []
        try:
            answers.append(method(engine, *args, **kwargs))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if not engine.group.end_call(out_of_memory=not answers):
            return answers[0]
        engine.recover()  # out here the traceback is gone, and with it the failed pass
        raise OutOfMemory

    return guarded


def _in_passes(
    method: Callable[["TorchEngine", Sequence[Any]], Sequence[T]],
) -> Callable[["TorchEngine", Sequence[Any]], Sequence[T]]:
    """Keeps apart the requests that cannot share a pass. Most batches have none."""

    def split(engine: "TorchEngine", batch: Sequence[Any]) -> Sequence[T]:
        passes, stable = defaultdict(list), engine.stable_positions
        for index, (problem, prompts, *_) in enumerate(batch):
            # Some models' rotations depend on the longest sequence of a pass.
            longest = stable and max(problem.length(np.shape(prompts)[-1]), stable)
            steps = problem.goal.within and steps_of(problem)
            # A lone prompt may be a verdict's. In half precision, only alone is it as the user's.
            is_lone = steps and len(prompts) == 1 and engine.model.dtype != torch.float32
            passes[problem.goal, steps, longest, index if is_lone else -1].append(index)
        if len(passes) == 1:
            return method(engine, batch)
        answers = [method(engine, [batch[i] for i in own]) for own in passes.values()]
        back = np.argsort(np.concatenate(list(passes.values())))
        return Later(lambda: map(list(chain(*answers)).__getitem__, back))

    return split


class TorchEngine:
    """All that is as large as the vocabulary stays on the device; a batch ends in one transfer."""

    name = "torch"

    def __init__(
        self,
        model: Any,
        *,
        fast_path: bool = True,
        longest: int | None = None,
        group: Group | None = None,
        prepares: bool = True,
    ) -> None:
        """`longest` is the longest sequence to come. `group` has the rest of a sharded model.

        Unless it `prepares`, what only a search needs is made when one first asks.
        """
        self.model, self.group = model.eval().requires_grad_(False), group or Group()
        kind = "cpu" if model.device.type == "cpu" else "cuda"
        self.batch_tokens, self.least_batch_tokens = BATCH_TOKENS[kind], LEAST_BATCH_TOKENS[kind]
        if model.device.type == "cuda":  # cuDNN would plan anew for each shape of batch
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.rounding = ROUNDING[str(model.dtype).removeprefix("torch.")]
        self.stable_positions = stable_positions(model.config)
        self._lanes = Lanes(model)
        self.batches_in_flight = self._lanes.batches_in_flight
        self._fast_path, self._longest = fast_path, longest
        if prepares:
            _ = self._embeddings, self._packed

    @cached_property
    def _embeddings(self) -> Embeddings:
        embeddings = Embeddings(self.model.get_input_embeddings(), self.group)
        self._lanes.finish()
        return embeddings

    @cached_property
    def _packed(self) -> PackedModel | None:
        packed = packed_model(self.model, self._lanes, self._longest) if self._fast_path else None
        self._lanes.finish()
        return packed

    @cached_property
    def uses_fast_path(self) -> bool:
        return self._packed is not None

    @cached_property
    def prefix_weight(self) -> float:
        return 0.125 if self._packed else 1.0  # each candidate still copies the keys

    @_reports_out_of_memory
    @_in_passes
    @torch.no_grad()
    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        with self._lanes.next():
            done = self._pass(batch)
            judge = Judge(done.logits, [(one, len(own)) for one, own in batch])
            table = download(torch.cat([judge.table(), judge.beside()]))
        costs = done.model_tokens

        def answers() -> Iterator[Scores]:
            parts = np.split(table(), np.cumsum([len(own) for _, own in batch])[:-1], axis=1)
            for (problem, _), part, cost in zip(batch, parts, costs, strict=True):
                leaders, matched = part[2:4].astype(np.int64)
                beside = None
                if count := len(problem.beside):
                    beside = part[5:].T.reshape(len(leaders), 2, -1)[:, :, :count]
                cached = self._cached(problem)
                yield Scores(
                    part[0], part[1], leaders, cost, cached, matched.tolist(), beside=beside
                )

        return Later(answers, done.reads)

    @_reports_out_of_memory
    @_in_passes
    @torch.no_grad()
    def decode(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        with self._lanes.next():
            return Later(continued(self.model, batch))

    @_reports_out_of_memory
    @_in_passes
    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> Sequence[Swaps]:
        problems = [problem for problem, prompt, _ in batch for _ in prompt]
        with self._lanes.next():
            gradient, done = self._gradients([(problem, prompt) for problem, prompt, _ in batch])
            most = max(top for *_, top in batch)
            ranked = download(self._embeddings.best_swaps(gradient, problems, most))
        costs = done.model_tokens

        def answers() -> Iterator[Swaps]:
            parts = np.split(ranked(), np.cumsum([len(item[1]) for item in batch])[:-1], axis=1)
            for (problem, _, top), part, cost in zip(batch, parts, costs, strict=True):
                # A search keeps its answers, and a view would keep the whole batch's.
                tokens, near_target = part[:, :, : min(top, (part[0, 0] >= 0).sum())].copy()
                yield Swaps(tokens, near_target, 2 * cost, self._cached(problem))

        return Later(answers, done.reads)

    @_reports_out_of_memory
    def token_gradients(self, batch: Sequence[tuple[Problem, Ids]]) -> Floats:
        """d loss / d one-hot input, as [all prompt positions, vocabulary]."""
        return download(self._gradients(batch)[0])()

    @_reports_out_of_memory
    @_in_passes
    @torch.no_grad()
    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        with self._lanes.next():
            return Later(replayed(self.model, batch))

    @_reports_out_of_memory
    @torch.no_grad()
    def likeliest(self, batch: Sequence[tuple[Tokens, int]]) -> Sequence[tuple[Ids, Floats]]:
        logits, _ = last_logits(self.model, [sequence for sequence, _ in batch], [1] * len(batch))
        best = logits.topk(min(max(count for _, count in batch), logits.shape[1]))
        tokens, values = best.indices.cpu().numpy(), best.values.cpu().numpy()
        return [(tokens[i, :count], values[i, :count]) for i, (_, count) in enumerate(batch)]

    @_reports_out_of_memory
    @torch.no_grad()
    def neighbours(self, problem: Problem, token: int, count: int) -> Ids:
        """Outside the lanes, so that a search which asks does not wait for the batches in them."""
        return self._embeddings.neighbours(problem, token, count)

    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def recover(self) -> None:
        """Also keeps the ranks of a group in step, whose caches a failed call may leave unlike."""
        self._lanes.finish()
        self._embeddings.forget_neighbours()
        if self._packed is not None:
            self._packed.forget_prefixes()
        gc.collect()
        self.release_memory()

    def close(self) -> None:
        pass

    def _gradients(self, batch: Sequence[tuple[Problem, Ids]]) -> tuple[Tensor, Pass]:
        embedded: list[Tensor] = []

        def capture(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            # Not a prefix on its way into the cache, nor an image-text model's placeholder.
            if not torch.is_grad_enabled() or embedded:
                return output
            embedded.append(output.detach().requires_grad_())
            return embedded[0].clone()  # some models scale their embeddings in place

        requests = [(problem, prompt[None]) for problem, prompt in batch]
        with torch.enable_grad():
            with self.model.get_input_embeddings().register_forward_hook(capture):
                done = self._pass(requests)
            total = Judge(done.logits, [(problem, 1) for problem, _ in batch]).loss().sum()
            (gradient,) = torch.autograd.grad(total, embedded[0])
        # On the general path, each branch of a tree has its own copy of the prompt.
        most = max(map(len, done.prompt_rows))
        rows = [
            np.pad(own, ((0, most - len(own)), (0, 0)), constant_values=-1)
            for own in done.prompt_rows
        ]
        flat = nn.functional.pad(gradient.flatten(0, 1), (0, 0, 0, 1))
        return self._embeddings.by_token(flat[upload(np.hstack(rows), flat.device)].sum(0)), done

    def _cached(self, problem: Problem) -> int:
        return len(problem.before) if self.uses_fast_path else 0

    def _pass(self, batch: Sequence[tuple[Problem, Ids]]) -> Pass:
        return padded_pass(self.model, batch) if self._packed is None else self._packed(batch)
