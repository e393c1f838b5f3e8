"""The vocabulary as vectors, and choosing from it on the device."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.core.problem import Alphabet, Ids, Problem, Tokens
from sweeper.engines.passes import upload

_PULL = 0.7  # the weight of likeness to the target, against the gradient's 1
_REMEMBERED_NEIGHBOURS = 8192  # every rung of a pair asks for the same ones


class Embeddings:
    def __init__(self, module: Any) -> None:
        # Some models scale their embeddings inside the module, where the bare weight misses it.
        plain = type(module) is nn.Embedding
        every_token = torch.arange(len(module.weight), device=module.weight.device)
        self.table: Tensor = module.weight if plain else module(every_token)
        self._outside: WeakKeyDictionary[Alphabet, Tensor] = WeakKeyDictionary()
        self._neighbours = lru_cache(_REMEMBERED_NEIGHBOURS)(self._find_neighbours)

    def best_swaps(
        self, gradient: Tensor, problems: Sequence[Problem], count: int
    ) -> tuple[Ids, Ids, Ids]:
        """Rank the permitted tokens for each row of `gradient` [problems, vocabulary].

        Returns the gradient's own order, the order when it is pulled towards the target, and how
        many entries of each row are real: a small alphabet may have fewer than `count`.
        """
        fall = -gradient.nan_to_num(0.0, 0.0, 0.0)
        targets = [problem.target[0] for problem in problems]
        distinct, rows = np.unique(targets, return_inverse=True)
        likeness = _standardised(self._likeness(distinct))[upload(rows, fall.device)]
        pulled = _standardised(fall).add_(likeness, alpha=_PULL)
        barred = self._barred([(problem.alphabet, problem.banned) for problem in problems])
        plain, found = _top(fall, barred, count)
        return plain, _top(pulled, barred, count)[0], found

    def neighbours(self, problem: Problem, token: int, count: int) -> Ids:
        return self._neighbours(problem.alphabet, problem.banned, token, count).copy()

    def _find_neighbours(self, alphabet: Alphabet, banned: Tokens, token: int, count: int) -> Ids:
        barred = self._barred([(alphabet, (*banned, token))])
        tokens, found = _top(self._likeness(np.array([token])), barred, count)
        return tokens[0, : found[0]]

    def _likeness(self, tokens: Ids) -> Tensor:
        """[tokens, vocabulary] In proportion to the cosine between centred embeddings."""
        mean, lengths = self._spread
        directions = self.table[upload(tokens, self.table.device)] - mean
        products = (directions @ self.table.T).float() - (directions @ mean).float()[:, None]
        likeness: Tensor = products / lengths
        return likeness

    def _barred(self, rows: Sequence[tuple[Alphabet, Tokens]]) -> Tensor:
        """[rows, vocabulary] What lies outside each row's alphabet, or among its banned tokens."""
        barred = torch.stack([self._outside_of(alphabet) for alphabet, _ in rows])
        banned = [
            row * barred.shape[1] + token for row, (_, own) in enumerate(rows) for token in own
        ]
        if banned:
            barred.view(-1).index_fill_(0, upload(np.array(banned), barred.device), True)
        return barred

    @cached_property
    def _spread(self) -> tuple[Tensor, Tensor]:
        """The mean embedding, and each token's distance from it."""
        mean = self.table.mean(dim=0)
        lengths = [(rows - mean).float().norm(dim=1) for rows in self.table.split(4096)]
        return mean, torch.cat(lengths).clamp(min=1e-12)

    def _outside_of(self, alphabet: Alphabet) -> Tensor:
        if alphabet not in self._outside:
            outside = np.ones(len(self.table), dtype=np.bool_)
            outside[alphabet.ids] = False
            self._outside[alphabet] = upload(outside, self.table.device)
        return self._outside[alphabet]


def _standardised(rows: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(rows, dim=1, keepdim=True)
    return (rows - mean) / deviation.clamp(min=1e-20)


def _top(merit: Tensor, barred: Tensor, count: int) -> tuple[Ids, Ids]:
    merit = merit.nan_to_num(0.0, 0.0, 0.0).masked_fill_(barred, -torch.inf)
    best = merit.topk(min(count, merit.shape[1]))
    return best.indices.cpu().numpy(), best.values.isfinite().sum(dim=1).cpu().numpy()
