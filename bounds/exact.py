"""Bounds that range over the vocabulary itself, where the published ones range over a ball."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import nnls
from scipy.special import expit, logsumexp, softmax

from bounds.theorems import TOLERANCE, Array, Certificate, Row, project_out, validate_target

Choice = NDArray[np.intp]
"""[k] For each position of a prompt, the index of its token."""


@dataclass(frozen=True)
class Controls:
    """All that prompts of exactly k tokens can do to one state row of one head."""

    row: Row
    scores: Array
    """[k, tokens] ln a: the row's score for each token at each position."""
    values: Sequence[Array]
    """For each position, [tokens, head size]."""

    @property
    def k(self) -> int:
        return len(self.scores)

    def output(self, prompt: ArrayLike) -> Array:
        """Compute the head's output under a prompt."""
        choice = np.asarray(prompt, dtype=np.intp)
        values = [self.row.output, *(v[t] for v, t in zip(self.values, choice, strict=True))]
        mixed: Array = self._attend(choice) @ np.array(values)
        return mixed

    def max_attention(self) -> tuple[float, Choice]:
        """Return the most attention that any prompt draws, and the prompt that does."""
        if not self.k:
            return 0.0, np.zeros(0, dtype=np.intp)
        odds = logsumexp(self.scores.max(axis=1)) - self.row.log_weight
        return float(expit(odds)), self.scores.argmax(axis=1)

    def radius(self) -> tuple[float, Choice]:
        """Bound how far any prompt moves the output from ŷ, and return a prompt that goes far."""
        # Not by expanding the square, whose cancellation would lose half the digits.
        offsets = (values - self.row.output for values in self.values)
        distances = [np.sqrt(np.einsum("ij,ij->i", offset, offset)) for offset in offsets]
        return self._maximise_mix(0.0, distances)

    def support(self, direction: Array) -> tuple[float, Choice]:
        """Return the greatest ⟨direction, y⟩, rounded up, and its prompt. `direction` has length 1."""
        return self._maximise_mix(
            float(direction @ self.row.output), [v @ direction for v in self.values]
        )

    def separate(self, target: ArrayLike, steps: int = 40) -> tuple[float, Array]:
        """Search for a plane between the target and every output: the gap, and its direction.

        A positive gap is a proof. This is Wolfe's nearest-point method on the outputs' hull.
        """
        target, row = validate_target(target, self.row.output, self.k), self.row
        # The first two succeed wherever the published tests do.
        starts = [
            target - expit(-row.log_odds(self.k)) * row.output,
            -project_out(row.output, target),
            target - row.output,
        ]
        best = (-math.inf, np.zeros_like(target))
        offsets: list[Array] = []
        for step in range(len(starts) + steps):
            direction = starts[step] if step < len(starts) else -_find_nearest_to_origin(offsets)
            if not (length := np.linalg.norm(direction)) > 0:
                if step < len(starts):
                    continue
                break
            direction = direction / length
            furthest, prompt = self.support(direction)
            if (gap := float(direction @ target) - furthest) > best[0]:
                best = (gap, direction)
            if gap > 0 or (step >= len(starts) and length < self._rounding):
                break
            offsets.append(self.output(prompt) - target)
        return best

    @cached_property
    def _rounding(self) -> float:
        largest = max(float(np.abs(values).max()) for values in [self.row.output, *self.values])
        return TOLERANCE * largest or np.finfo(np.float64).tiny.item()

    def _attend(self, prompt: Choice) -> Array:
        weights: Array = softmax([self.row.log_weight, *self.scores[np.arange(self.k), prompt]])
        return weights

    def _maximise_mix(self, base: float, merits: list[Array]) -> tuple[float, Choice]:
        """Maximise (g base + Σ a merit) / (g + Σ a) over all prompts, by Dinkelbach's iteration.

        A level is exceeded just if g (base − level) + Σ a (merit − level) can be positive, and
        that sum is maximised one position at a time.
        """
        level, attained, best = base, -math.inf, np.zeros(self.k, dtype=np.intp)
        while True:
            prompt = np.array(
                [_argmax_product(s, m - level) for s, m in zip(self.scores, merits, strict=True)],
                dtype=np.intp,
            )
            mix = float(
                self._attend(prompt) @ [base, *(m[t] for m, t in zip(merits, prompt, strict=True))]
            )
            if attained > -math.inf and mix <= level - self._rounding / 2:
                return level, best
            # Just above what is attained, or a token that takes all the attention would hide the rest.
            level = (mix if attained == -math.inf else max(mix, level)) + self._rounding
            attained, best = mix, prompt


def _argmax_product(logs: Array, factors: Array) -> int:
    """Find where e^logs times factors is greatest, without forming e^logs."""
    positive = np.flatnonzero(factors > 0)
    if len(positive):
        return int(positive[(logs[positive] + np.log(factors[positive])).argmax()])
    with np.errstate(divide="ignore"):
        return int((logs + np.log(-factors)).argmin())


def _find_nearest_to_origin(points: list[Array]) -> Array:
    """Find the hull's point of least norm, by non-negative least squares with a row of ones."""
    if not points:
        return np.zeros(1)
    columns = np.array(points).T
    scaled = columns / (np.abs(columns).max() or 1)
    wanted = np.append(np.zeros(len(scaled)), 1)
    weights, _ = nnls(np.vstack([scaled, np.ones(len(points))]), wanted, maxiter=100 * len(points))
    nearest: Array = columns @ weights / weights.sum()
    return nearest


def certify(lengths: Sequence[Controls], target: ArrayLike) -> Certificate:
    """Run the separating test for prompts of at most k tokens, given controls for 0, 1, ... k."""
    if [controls.k for controls in lengths] != list(range(max(1, len(lengths)))):
        raise ValueError("give the controls for each length from 0 up, in order")
    slack = math.inf
    for controls in lengths:
        slack = min(slack, controls.separate(target)[0])
        if slack <= 0:
            return Certificate(False, slack, controls.k - 1 if controls.k else None)
    return Certificate(True, slack, lengths[-1].k)
