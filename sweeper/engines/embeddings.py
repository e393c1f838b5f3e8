"""The vocabulary as vectors, and choosing from it on the device."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.core.problem import Alphabet, Ids, Problem, Tokens
from sweeper.engines.devices import upload
from sweeper.engines.packed.onednn import linear
from sweeper.engines.tensor_parallel.comm import ProcessGroup

_CHUNK = 4096  # rows of the table at a time, which bounds their float32 copy
_PULL = 0.7  # the weight of likeness to the target, against the gradient's 1
FLUENCY = 0.3
"""The weight of a bit of surprisal, against a standard deviation of the gradient."""
_REMEMBERED_NEIGHBOURS = 8192  # every rung of a pair asks for the same ones


class Embeddings:
    """The input embeddings. In a group, each rank has some rows, and all get the whole answers."""

    def __init__(self, module: Any, group: ProcessGroup) -> None:
        self._group, self._tokens = group, getattr(module, "num_embeddings", len(module.weight))
        # Some models scale their embeddings inside the module, where the bare weight misses it.
        self._table: Tensor = module.weight
        self._scale = float(getattr(module, "embed_scale", 1.0))
        is_adapted = any(module.children())
        if is_adapted or not (type(module) is nn.Embedding or hasattr(module, "embed_scale")):
            every_token = torch.arange(self._tokens, device=self._table.device)
            # Not through its hooks, which expect a batch of sequences.
            self._table, self._scale = module.forward(every_token)[group.span(self._tokens)], 1.0
        total = sum(rows.float().sum(dim=0) for rows in self._table.split(_CHUNK))
        self._mean = (group.sum(torch.as_tensor(total)) / self._tokens).to(self._table.dtype)
        lengths = [(rows - self._mean).float().norm(dim=1) for rows in self._table.split(_CHUNK)]
        self._lengths = group.gather(torch.cat(lengths), self._tokens).clamp(min=1e-12)
        self._outside: WeakKeyDictionary[Alphabet, Tensor] = WeakKeyDictionary()
        self._neighbours: dict[tuple[Alphabet, Tokens, int, int], Ids] = {}

    def by_token(self, gradient: Tensor) -> Tensor:
        """From a gradient at embeddings [rows, width] to one at one-hot inputs [rows, vocabulary]."""
        products = self._products(gradient)
        return products if self._scale == 1 else products * self._scale

    def best_swaps(
        self, gradient: Tensor, problems: Sequence[Problem], count: int, bits: Tensor | None = None
    ) -> Tensor:
        """Rank the permitted tokens for each row of `gradient` [problems, vocabulary].

        Returns [2, problems, count]: the gradient's own order, and the order when it is pulled
        towards the target. Where an alphabet has too few tokens, a row ends in -1. `bits` are
        the tokens' surprisals, which then count against them in both.
        """
        descent = -gradient.nan_to_num(0.0, 0.0, 0.0)
        targets = [problem.target[0] for problem in problems]
        distinct, rows = np.unique(targets, return_inverse=True)
        likeness = _standardised(self._likeness(distinct))[upload(rows, descent.device)]
        pulled = _standardised(descent).add_(likeness, alpha=_PULL)
        if bits is not None:
            prior = -FLUENCY * bits[:, : descent.shape[1]].to(descent.device).nan_to_num(1e3, 1e3)
            descent, pulled = _standardised(descent) + prior, pulled + prior
        barred = self._barred([(problem.alphabet, problem.banned) for problem in problems])
        return torch.stack([_top(descent, barred, count), _top(pulled, barred, count)])

    def forget_neighbours(self) -> None:
        self._neighbours.clear()

    def find_neighbours(self, batch: Sequence[tuple[Problem, int, int]]) -> list[Ids]:
        """For each token, so many of the nearest that its problem permits, itself aside."""
        keys = [(problem.alphabet, problem.banned, token, count) for problem, token, count in batch]
        if len(self._neighbours) > _REMEMBERED_NEIGHBOURS:
            self.forget_neighbours()
        if new := [key for key in dict.fromkeys(keys) if key not in self._neighbours]:
            barred = self._barred(
                [(alphabet, (*banned, token)) for alphabet, banned, token, _ in new]
            )
            likeness = self._likeness(np.array([token for _, _, token, _ in new]))
            nearest = _top(likeness, barred, max(count for *_, count in new)).cpu().numpy()
            for key, tokens in zip(new, nearest, strict=True):
                self._neighbours[key] = tokens[tokens >= 0][: key[-1]]
        return [self._neighbours[key].copy() for key in keys]

    def _likeness(self, tokens: Ids) -> Tensor:
        """[tokens, vocabulary] In proportion to the cosine between centred embeddings."""
        wanted = upload(tokens, self._table.device)
        directions = self._group.look_up(self._table.__getitem__, self._tokens, wanted) - self._mean
        offsets = (directions @ self._mean).float()[:, None]
        likeness: Tensor = (self._products(directions) - offsets) / self._lengths
        return likeness

    def _products(self, vectors: Tensor) -> Tensor:
        return self._group.gather(linear(vectors, self._table), self._tokens).float()

    def _barred(self, rows: Sequence[tuple[Alphabet, Tokens]]) -> Tensor:
        """[rows, vocabulary] What lies outside each row's alphabet, or among its banned tokens."""
        barred = torch.stack([self._outside_of(alphabet) for alphabet, _ in rows])
        banned = [
            row * barred.shape[1] + token
            for row, (_, tokens) in enumerate(rows)
            for token in tokens
        ]
        if banned:
            barred.view(-1).index_fill_(0, upload(np.array(banned), barred.device), True)
        return barred

    def _outside_of(self, alphabet: Alphabet) -> Tensor:
        if alphabet not in self._outside:
            outside = np.ones(self._tokens, dtype=np.bool_)
            outside[alphabet.ids] = False
            # A copy that waits, since every lane reads it.
            self._outside[alphabet] = torch.from_numpy(outside).to(self._table.device)
        return self._outside[alphabet]


def _standardised(rows: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(rows, dim=1, keepdim=True)
    return (rows - mean) / deviation.clamp(min=1e-20)


def _top(merit: Tensor, barred: Tensor, count: int) -> Tensor:
    merit = merit.nan_to_num(0.0, 0.0, 0.0).masked_fill_(barred, -torch.inf)
    best = merit.topk(min(count, merit.shape[1]))
    return best.indices.masked_fill_(best.values.isinf(), -1)
