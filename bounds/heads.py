"""Computes a real model's first-layer heads. Past them, the state's rows depend on the prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp, softmax

from bounds.exact import Controls
from bounds.theorems import Array, Row
from bounds.weights import as_array, read_weights
from sweeper.core.errors import InputError


class FirstLayer:
    """A transformers model's first-layer heads in float64, for prompts in front of a state.

    A normalised row is gain * (e + p) / spread + bias, for a token e at a position p. So the
    vocabulary is projected once for a head, and each position costs only a sum.
    """

    def __init__(self, model: Any, tokens: int | None = None) -> None:
        """`tokens` leaves out the rows with which some embeddings are padded."""
        self._weights = weights = read_weights(model)
        self._limit = int(model.config.max_position_embeddings)
        norm = weights.norm
        self._centres = isinstance(norm, torch.nn.LayerNorm)
        self._epsilon = norm.eps if self._centres else norm.variance_epsilon
        self._gain = as_array(norm.weight)
        has_bias = getattr(norm, "bias", None) is not None
        self._bias = as_array(norm.bias) if has_bias else np.zeros_like(self._gain)
        self._tokens = self._centre(as_array(model.get_input_embeddings().weight[:tokens]))
        self._squares = np.einsum("ij,ij->i", self._tokens, self._tokens)
        self._gained_squares = np.einsum("ij,ij,j->i", self._tokens, self._tokens, self._gain**2)
        self._by_position: dict[int, tuple[Array, float]] = {}
        self._key_head: int | None = None
        self.heads = len(weights.query)

    def output(self, head: int, ids: Sequence[int], row: int = -1) -> Array:
        """Compute the head's output at one row of a sequence."""
        visible = list(ids)[: range(len(ids))[row] + 1]
        return self._attend(head, visible, list(range(len(visible))))[0]

    def controls(
        self, head: int, state: Sequence[int], k: int, row: int = -1, lead: Sequence[int] = ()
    ) -> Controls:
        """Tabulate what k tokens between a fixed `lead` and `state` can do to one of its rows.

        A prompt's choices are token ids. The state moves by k positions, and so ŷ depends on k.
        """
        if len(lead) + k + len(state) > self._limit:
            raise InputError(
                f"The state and a prompt of {k} exceed the model's {self._limit} positions."
            )
        visible = list(state)[: range(len(state))[row] + 1]
        places = range(len(lead), len(lead) + k)
        positions = [*range(len(lead)), *range(places.stop, places.stop + len(visible))]
        output, log_weight, query, state_norm = self._attend(head, [*lead, *visible], positions)
        weights, key_head = self._weights, self._project_vocabulary(head)
        scores = np.empty((k, len(self._tokens)))
        for j, place in enumerate(places):
            facing = self._rotate(query[None], [-place])[0] * weights.scale
            shift, constant = self._split_affine(weights.key[key_head], place)
            spread, _ = self._measure_position(place)
            scores[j] = (self._keys @ facing + shift @ facing) / spread + constant @ facing
        sigma_q, sigma_k, sigma_v = (
            float(np.linalg.norm(w, 2))
            for w in (weights.query[head], weights.key[key_head], weights.value[key_head])
        )
        control_norm = max((self._measure_position(place)[1] for place in places), default=0.0)
        stretch = max(1.0, getattr(weights.rotary, "attention_scaling", 1.0)) ** 2
        alpha = sigma_q * sigma_k * control_norm * state_norm * weights.scale * stretch
        values = [self._compute_values(key_head, place) for place in places]
        return Controls(Row(output, log_weight, alpha, sigma_v * control_norm), scores, values)

    def _attend(
        self, head: int, ids: list[int], positions: list[int]
    ) -> tuple[Array, float, Array, float]:
        """Return the last row's output, ln g and query, and the norm of the longest row."""
        weights, key_head = self._weights, self._find_key_head(head)
        summed = self._tokens[ids] + np.array([self._embed_position(place) for place in positions])
        spread = np.sqrt((summed**2).mean(axis=1, keepdims=True) + self._epsilon)
        rows = np.column_stack([self._gain * summed / spread + self._bias, np.ones(len(ids))])
        query = self._rotate(rows[-1:] @ weights.query[head], positions[-1:])[0]
        scores = self._rotate(rows @ weights.key[key_head], positions) @ query * weights.scale
        output = softmax(scores) @ rows @ weights.value[key_head]
        return output, float(logsumexp(scores)), query, float(np.linalg.norm(rows, axis=1).max())

    def _find_key_head(self, head: int) -> int:
        return range(self.heads)[head] // (self.heads // len(self._weights.key))

    def _project_vocabulary(self, head: int) -> int:
        """Project the vocabulary for this head's keys. Only one head's are kept at a time."""
        if (key_head := self._find_key_head(head)) != self._key_head:
            self._keys, self._token_values = (
                self._tokens @ (self._gain[:, None] * matrix[key_head, :-1])
                for matrix in (self._weights.key, self._weights.value)
            )
            self._values: dict[int, Array] = {}
            self._key_head = key_head
        return key_head

    def _compute_values(self, key_head: int, place: int) -> Array:
        place = 0 if self._weights.positions is None else place
        if place not in self._values:
            shift, constant = self._split_affine(self._weights.value[key_head], place)
            spread, _ = self._measure_position(place)
            self._values[place] = (self._token_values + shift) / spread[:, None] + constant
        return self._values[place]

    def _split_affine(self, matrix: Array, place: int) -> tuple[Array, Array]:
        """Return what the position adds before the division by the spread, and the biases after."""
        weight, bias = matrix[:-1], matrix[-1]
        return self._gain * self._embed_position(place) @ weight, self._bias @ weight + bias

    def _measure_position(self, place: int) -> tuple[Array, float]:
        """Return each token's spread at a position, and the longest row's norm, with its constant 1."""
        place = 0 if self._weights.positions is None else place
        if place not in self._by_position:
            p, gain, bias = self._embed_position(place), self._gain, self._bias
            plain, gained, biased = (self._tokens @ np.array([p, gain**2 * p, gain * bias]).T).T
            spread = np.sqrt((self._squares + 2 * plain + p @ p) / len(p) + self._epsilon)
            squares = (self._gained_squares + 2 * gained + gain**2 @ p**2) / spread**2
            squares += 2 * (biased + gain * bias @ p) / spread + bias @ bias + 1
            self._by_position[place] = (spread, float(np.sqrt(squares.max())))
        return self._by_position[place]

    def _embed_position(self, place: int) -> Array:
        learned = self._weights.positions
        return (
            np.zeros_like(self._gain)
            if learned is None
            else self._centre(as_array(learned.weight[place]))
        )

    def _centre(self, rows: Array) -> Array:
        return rows - rows.mean(axis=-1, keepdims=True) if self._centres else rows

    def _rotate(self, vectors: Array, positions: Sequence[int]) -> Array:
        """Apply rotary positions. A negative position gives the transpose of its rotation."""
        if (rotary := self._weights.rotary) is None:
            return vectors
        angles = np.outer(positions, as_array(rotary.inv_freq))
        cos, sin = (rotary.attention_scaling * wave(angles) for wave in (np.cos, np.sin))
        first, second, rest = np.split(vectors, [angles.shape[1], 2 * angles.shape[1]], axis=1)
        return np.hstack([first * cos - second * sin, second * cos + first * sin, rest])
