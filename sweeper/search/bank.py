"""Learns the token bank: a few features for each token, from what the model's layers make of it.

A token's embedding says little of what it does to a later state, and its activations say much.
They do not depend on the pair, so one pass over the alphabet serves a whole run.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweeper.core.constraints import PromptConstraints
from sweeper.core.engine import Engine
from sweeper.core.problem import Bank, Floats, Ids
from sweeper.core.task import Call, Task, Work

FEATURES = 128
_SAMPLE = 2048  # tokens that the principal components are taken from; a task has as many
_TOKENS_A_CALL = 256
_MOST_FITTED = 768  # prompts
_LEAST_VARIANCE = 1e-6  # of the first component's: below it lies rounding


def count_bank_tokens(alphabet_size: int) -> int:
    """The model tokens that learning a bank takes: each token passes behind one other."""
    return 2 * alphabet_size


def count_bank_tasks(alphabet_size: int) -> int:
    return -(-alphabet_size // _SAMPLE)


def plan_fit(bank: Bank, scored: int, k: int, top: int, parameters: int) -> tuple[int, int]:
    """How many of the latest prompts to fit, and the model tokens that take as much arithmetic.

    On a very small model fewer are fitted, or the fit would cost more than the tries that it picks.
    """
    features = k * (bank.shape[2] + 1)
    fitted = min(scored, _MOST_FITTED, max(top, math.isqrt(top * parameters // features)))
    small, large = sorted((fitted, features))
    products = features * bank.shape[1] + small**2 * (large + small / 3)
    return fitted, math.ceil(products / parameters)


def learn_bank(constraints: PromptConstraints) -> Generator[Sequence[Task], list[Any], Bank]:
    """Yield rounds of tasks, and return the bank of the constraints' alphabet.

    A token that opens the input acts quite unlike one further on. Where a prompt can open it, the
    bank has a table for each.
    """
    ids, layout = constraints.alphabet.ids, constraints.layout
    order = np.random.default_rng(0).permutation(len(ids))
    ahead = np.full(len(ids), layout.lead[0]) if layout.lead else np.roll(ids[order], 1)
    positions = (0, 1) if layout.prompt_first and not layout.lead else (1,)
    sequences = np.column_stack([ahead, ids[order]])
    sample, *others = np.split(sequences, range(_SAMPLE, len(ids), _SAMPLE))
    ((projections, first),) = yield [BankTask(0, sample, positions)]
    tasks = [BankTask(key, part, positions, projections) for key, part in enumerate(others, 1)]
    rest = (yield tasks) if tasks else []
    features = np.concatenate([first, *(part for _, part in rest)], axis=1)
    bank = np.empty(features.shape, np.float16)
    for table, position in enumerate(positions):
        bank[table, ids.searchsorted(sequences[:, position])] = features[table]
    return bank


@dataclass(frozen=True)
class Projection:
    """From a token's activations to its features, whose mean length is 1."""

    mean: Floats
    matrix: Floats

    @classmethod
    def fit(cls, activations: Floats) -> "Projection":
        """Take the principal components of [tokens, layers, width], with every layer counting alike."""
        mean = activations.mean(0)
        spread = np.sqrt(np.square(activations - mean).mean((0, 2), keepdims=True)).clip(min=1e-9)
        centred = ((activations - mean) / spread).reshape(len(activations), -1)
        variances, mixtures = np.linalg.eigh(centred @ centred.T)
        variances, mixtures = variances[::-1][:FEATURES], mixtures[:, ::-1][:, :FEATURES]
        kept = variances > _LEAST_VARIANCE * max(variances[0], 1)
        # Half whitened: small components matter more than their size says, but not equally.
        matrix = centred.T @ mixtures * (kept / variances.clip(min=1e-9) ** 0.75)
        matrix /= np.linalg.norm(centred @ matrix, axis=1).mean() or 1
        matrix /= np.broadcast_to(spread[0], mean.shape).reshape(-1, 1)
        return cls(mean, matrix.astype(np.float32))

    def apply(self, activations: Floats) -> Floats:
        return (activations - self.mean).reshape(len(activations), -1) @ self.matrix


@dataclass(frozen=True)
class BankTask:
    """Its work returns any projections that it has fitted, and [positions, sequences, features]."""

    key: int
    sequences: Ids
    """[count, 2]"""
    positions: tuple[int, ...]
    projections: Sequence[Projection] = ()

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        parts = []
        for start in range(0, len(self.sequences), _TOKENS_A_CALL):
            activations = yield Call.activations(self.sequences[start : start + _TOKENS_A_CALL])
            parts.append(activations[:, self.positions])
        by_position = np.concatenate(parts).swapaxes(0, 1)
        fitted = [] if self.projections else list(map(Projection.fit, by_position))
        projections = zip(self.projections or fitted, by_position, strict=True)
        return fitted, np.stack([projection.apply(rows) for projection, rows in projections])
