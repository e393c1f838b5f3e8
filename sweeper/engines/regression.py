"""The surrogate: a linear model of a prompt's merit in its tokens' features, fitted on the device."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from sweeper.core.problem import Alphabet, Floats, Ids, Problem
from sweeper.engines.devices import upload
from sweeper.engines.packed.onednn import linear

_RIDGE = 0.3
_INTERCEPT = 3.0  # a large feature, so that the ridge hardly holds it back
_WEAR = 0.1  # of the merits' spread: what a token forfeits for having been tried at a position

Request = tuple[Problem, Ids, Floats, int]


class Surrogate:
    """Ranks the tokens of an alphabet that has a bank, for each position of a prompt.

    A token's rank is by what a ridge regression expects of it, plus a bonus if it is untried. The
    bonus grows with the length of its features, as short witnesses are nearly always unusual tokens.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: WeakKeyDictionary[Alphabet, Tensor] = WeakKeyDictionary()

    def shortlist(self, batch: Sequence[Request]) -> list[list[Ids]]:
        """Answer requests of one alphabet. One product a table serves them all."""
        alphabet = batch[0][0].alphabet
        tables = self._read_tables(alphabet)
        tried = [alphabet.ids.searchsorted(prompts) for _, prompts, _, _ in batch]
        kinds = [_choose_tables(problem, prompts.shape[1]) for problem, prompts, _, _ in batch]
        fits = [
            _fit(tables, kind, places, merits)
            for kind, places, (_, _, merits, _) in zip(kinds, tried, batch, strict=True)
        ]
        weights, kind_of_row = torch.cat(fits), np.concatenate(kinds)
        expected = weights.new_empty((len(weights), len(alphabet.ids)))
        for kind in np.unique(kind_of_row).tolist():
            rows = upload(np.flatnonzero(kind_of_row == kind), self._device)
            expected[rows] = linear(weights[rows], tables[kind])
        parts = expected.split([len(kind) for kind in kinds])
        for part, fit, kind, places, request in zip(parts, fits, kinds, tried, batch, strict=True):
            _demote_tried(part, fit[0, -1], tables, kind, places)
            if banned := request[0].banned:
                part[
                    :, upload(np.flatnonzero(np.isin(alphabet.ids, banned)), self._device)
                ] = -torch.inf
        # Each request's own count, since the order of ties depends on how many are asked for.
        tops = [
            part.topk(min(top, part.shape[1])) for part, (*_, top) in zip(parts, batch, strict=True)
        ]
        flat = [top.indices.masked_fill_(top.values.isinf(), -1).flatten() for top in tops]
        chosen = np.split(torch.cat(flat).cpu().numpy(), np.cumsum([len(f) for f in flat])[:-1])
        return [
            [alphabet.ids[row[row >= 0]] for row in places.reshape(prompts.shape[1], -1)]
            for places, (_, prompts, _, _) in zip(chosen, batch, strict=True)
        ]

    def forget(self) -> None:
        self._tables.clear()

    def _read_tables(self, alphabet: Alphabet) -> Tensor:
        """[tables, tokens, features + 1] The bank, with each token's length as a last feature."""
        if alphabet not in self._tables:
            assert alphabet.bank is not None
            bank = torch.from_numpy(alphabet.bank.astype(np.float32)).to(self._device)
            self._tables[alphabet] = torch.cat([bank, bank.norm(dim=2, keepdim=True)], dim=2)
        return self._tables[alphabet]


def _choose_tables(problem: Problem, k: int) -> Ids:
    """[k] Which of the bank's tables describes a token at each position of the prompt."""
    return np.array([-1 if problem.before or place else 0 for place in range(k)])


def _fit(tables: Tensor, kinds: Ids, places: Ids, merits: Floats) -> Tensor:
    """[k, features + 1] Each position's weights. The last is that of the bonus for being untried."""
    kept = np.flatnonzero(np.isfinite(merits))
    k, device = len(kinds), tables.device
    if len(kept) < 2:
        return torch.nn.functional.pad(tables.new_ones((k, 1)), (tables.shape[2] - 1, 0))
    rows = tables[upload(kinds, device), upload(places[kept], device)]
    # An unusual token's effect is large, and so is the error in predicting it.
    trust = rows[:, :, -1].square().mean(1, keepdim=True).clamp(min=1e-4).rsqrt()
    inputs = torch.nn.functional.pad(rows[:, :, :-1].flatten(1), (0, 1), value=_INTERCEPT) * trust
    outputs = upload(merits[kept] - np.median(merits[kept]), device).float()[:, None] * trust
    if len(inputs) < inputs.shape[1]:
        weights = inputs.T @ _solve_ridge(inputs @ inputs.T, outputs)
    else:
        weights = _solve_ridge(inputs.T @ inputs, inputs.T @ outputs)
    bonus = (outputs.std().clamp(min=1e-6) / math.sqrt(k)).expand(k, 1)
    return torch.cat([weights[:-1].view(k, -1), bonus], dim=1).nan_to_num(0.0, 0.0, 0.0)


def _solve_ridge(gram: Tensor, outputs: Tensor) -> Tensor:
    gram.diagonal().add_(_RIDGE)
    solution: Tensor = torch.linalg.solve_ex(gram, outputs).result  # `solve` waits for the device
    return solution


def _demote_tried(expected: Tensor, bonus: Tensor, tables: Tensor, kinds: Ids, places: Ids) -> None:
    """Take the bonus from tokens that a position has held. Alone, they have nothing left to show."""
    k, tokens = expected.shape
    cells, counts = np.unique(places + tokens * np.arange(k), return_counts=True)
    positions, columns, kind = upload(
        np.stack([*divmod(cells, tokens), kinds[cells // tokens]]), expected.device
    )
    wear = _WEAR * np.sqrt(k * counts) if k > 1 else np.full(len(cells), np.inf)
    penalty = tables[kind, columns, -1] + upload(wear.astype(np.float32), expected.device)
    expected[positions, columns] -= bonus * penalty
