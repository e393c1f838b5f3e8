"""Scores, gradients and replays on a transformers model."""

import gc
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from itertools import pairwise
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.core.engine import OutOfMemory, Replay, Scores, Swaps
from sweeper.core.problem import Floats, Ids, Problem, Tokens
from sweeper.engines import packed
from sweeper.engines.embeddings import Embeddings
from sweeper.engines.passes import Pass, padded_pass, plain_logits, upload

BATCH_TOKENS = {"cpu": 768, "cuda": 8192}
ROUNDING = {"float32": 2e-3, "float16": 0.25, "bfloat16": 2.0}

P = ParamSpec("P")
T = TypeVar("T")


def _reports_out_of_memory(method: Callable[P, T]) -> Callable[P, T]:
    @wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(*args, **kwargs)
        except (torch.OutOfMemoryError, MemoryError):
            pass
        except RuntimeError as error:
            # The CPU's allocator, cuBLAS and the CUDA runtime have no error type for it.
            if not re.search("can't allocate memory|ALLOC_FAILED|out of memory", str(error)):
                raise
        # Out here the traceback is gone, and with it the tensors of the failed pass.
        gc.collect()
        torch.cuda.empty_cache()
        raise OutOfMemory

    return guarded


class TorchEngine:
    """All that is as large as the vocabulary stays on the device; a batch ends in one transfer."""

    name = "torch"

    def __init__(self, model: Any, *, fast_path: bool = True) -> None:
        self.model = model.eval().requires_grad_(False)
        self.batch_tokens = BATCH_TOKENS[model.device.type]
        if model.device.type == "cuda":  # cuDNN would plan anew for each shape of batch
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.rounding = ROUNDING[str(model.dtype).removeprefix("torch.")]
        self._packed = packed.PackedModel(model) if fast_path and packed.supports(model) else None

    @property
    def prefix_weight(self) -> float:
        return 0.125 if self.uses_fast_path else 1.0  # each candidate still copies the keys

    @property
    def uses_fast_path(self) -> bool:
        return self._packed is not None

    @_reports_out_of_memory
    @torch.no_grad()
    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> list[Scores]:
        done = self._pass(batch)
        table = _judge(done.logits, _targets(batch))
        sizes = [len(prompts) * len(problem.target) for problem, prompts in batch]
        answers = []
        for (problem, prompts), part, cost in zip(
            batch, np.split(table, np.cumsum(sizes)[:-1], axis=1), done.model_tokens, strict=True
        ):
            loss, margin, leader, _ = part.reshape(4, len(prompts), -1)
            leaders = leader[:, 0].astype(np.int64)
            cached = self._cached(problem)
            answers.append(Scores(loss.mean(axis=1), margin.min(axis=1), leaders, cost, cached))
        return answers

    @_reports_out_of_memory
    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> list[Swaps]:
        gradient, costs = self.token_gradients([(problem, prompt) for problem, prompt, _ in batch])
        problems = [problem for problem, prompt, _ in batch for _ in prompt]
        top = max(top for *_, top in batch)
        tokens, near_target, found = self._embeddings.best_swaps(gradient, problems, top)
        ends = pairwise(np.cumsum([0, *(len(prompt) for _, prompt, _ in batch)]))
        answers = []
        for (problem, _, top), (start, end), cost in zip(batch, ends, costs, strict=True):
            kept = np.s_[start:end, : min(top, found[start])]
            # A search keeps its answers, and a view would keep the whole batch's.
            answers.append(
                Swaps(tokens[kept].copy(), near_target[kept].copy(), cost, self._cached(problem))
            )
        return answers

    def token_gradients(self, batch: Sequence[tuple[Problem, Ids]]) -> tuple[Tensor, list[int]]:
        """d loss / d one-hot input, as [all prompt positions, vocabulary], and each one's cost."""
        embedded: list[Tensor] = []

        def capture(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            if not torch.is_grad_enabled():  # a prefix on its way into the cache
                return output
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # some models scale their embeddings in place

        requests = [(problem, prompt[None]) for problem, prompt in batch]
        with torch.enable_grad():
            with self.model.get_input_embeddings().register_forward_hook(capture):
                done = self._pass(requests)
            device = done.logits.device
            losses = nn.functional.cross_entropy(
                done.logits.float(), upload(_targets(requests), device), reduction="none"
            )
            shares = [1 / len(problem.target) for problem, _ in batch for _ in problem.target]
            total = losses @ upload(np.array(shares, dtype=np.float32), device)
            (gradient,) = torch.autograd.grad(total, embedded[-1])
        rows = upload(np.concatenate([rows[0] for rows in done.prompt_rows]), gradient.device)
        by_token = gradient.flatten(0, 1)[rows] @ self._embeddings.table.T
        return by_token.float(), [2 * cost for cost in done.model_tokens]

    @_reports_out_of_memory
    @torch.no_grad()
    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> list[Replay]:
        sequences = [problem.sequence(prompt) for problem, prompt in batch]
        logits = self._unpadded(sequences, [len(problem.target) for problem, _ in batch])
        targets = np.concatenate([problem.target for problem, _ in batch])
        table = _judge(torch.cat(logits), targets, ranks=True)
        parts = np.split(table, np.cumsum([len(rows) for rows in logits])[:-1], axis=1)
        return [
            Replay(float(loss.mean()), float(margin.min()), int(rank.max()), len(sequence))
            for (loss, margin, _, rank), sequence in zip(parts, sequences, strict=True)
        ]

    @_reports_out_of_memory
    @torch.no_grad()
    def likeliest(self, batch: Sequence[tuple[Tokens, int]]) -> list[tuple[Ids, Floats]]:
        logits = torch.cat(self._unpadded([sequence for sequence, _ in batch], [1] * len(batch)))
        best = logits.topk(min(max(count for _, count in batch), logits.shape[1]))
        tokens, values = best.indices.cpu().numpy(), best.values.cpu().numpy()
        return [(tokens[i, :count], values[i, :count]) for i, (_, count) in enumerate(batch)]

    @torch.no_grad()
    def neighbours(self, problem: Problem, token: int, count: int) -> Ids:
        return self._embeddings.neighbours(problem, token, count)

    def close(self) -> None:
        pass

    @cached_property
    def _embeddings(self) -> Embeddings:
        return Embeddings(self.model.get_input_embeddings())

    def _cached(self, problem: Problem) -> int:
        return len(problem.before) if self.uses_fast_path else 0

    def _pass(self, batch: Sequence[tuple[Problem, Ids]]) -> Pass:
        return padded_pass(self.model, batch) if self._packed is None else self._packed(batch)

    def _unpadded(self, sequences: Sequence[Sequence[int]], lasts: list[int]) -> list[Tensor]:
        """Each sequence's last logits. Only sequences of one length share a pass."""
        alike = defaultdict(list)
        for index, (sequence, last) in enumerate(zip(sequences, lasts, strict=True)):
            alike[len(sequence), last].append(index)
        logits: dict[int, Tensor] = {}
        for (_, last), indices in alike.items():
            rows = plain_logits(self.model, [sequences[index] for index in indices], last)
            logits.update(zip(indices, rows, strict=True))
        return [logits[index] for index in range(len(sequences))]


def _targets(batch: Sequence[tuple[Problem, Ids]]) -> Ids:
    return np.concatenate([np.tile(problem.target, len(prompts)) for problem, prompts in batch])


def _judge(logits: Tensor, targets: Ids, ranks: bool = False) -> Floats:
    """[4, rows] The target's loss and margin, the top token, and the target's rank if asked for."""
    logits = logits.float()
    wanted = upload(targets, logits.device)[:, None]
    own = logits.gather(1, wanted)
    loss = logits.logsumexp(dim=1) - own[:, 0]
    rank = (logits > own).sum(dim=1).float() if ranks else torch.zeros_like(loss)
    rival = logits.scatter_(1, wanted, -torch.inf).max(dim=1)
    margin = own[:, 0] - rival.values
    broken = ~loss.isfinite()
    columns = [
        loss.masked_fill_(broken, torch.inf),
        margin.masked_fill_(broken, -torch.inf),
        torch.where(margin > 0, wanted[:, 0], rival.indices).float(),
        rank.masked_fill_(broken, logits.shape[1] - 1),
    ]
    return torch.stack(columns).cpu().numpy()
