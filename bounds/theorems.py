"""The two published tests. All is in float64 and in logarithms, since e^α overflows."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logsumexp, softmax

Array = NDArray[np.float64]

TOLERANCE = 1e-9
"""A test must pass by this much, relative to the sizes involved, so that rounding cannot decide."""


@dataclass(frozen=True)
class Certificate:
    """The result of a test of whether a head can produce a target output."""

    unreachable: bool
    """True is a proof. False proves nothing."""
    slack: float
    """By how much the test passes; not positive where it fails."""
    largest_k: float | None
    """The longest prompt that it rules out: a whole number, inf for any length, None for none."""


@dataclass(frozen=True)
class Row:
    """What the published tests know of one state row of one head."""

    output: Array
    """ŷ: the head's output with no control."""
    log_weight: float
    """ln g: the state's exponentiated scores, summed."""
    alpha: float
    """No control's score exceeds it."""
    value_bound: float
    """σv Mu: no control's value is longer."""

    def log_odds(self, k: int) -> float:
        """ln (k e^α / g): the most that k controls can outweigh the state by."""
        return math.log(k) + self.alpha - self.log_weight if k else -math.inf

    def attention_bound(self, k: int) -> float:
        return float(expit(self.log_odds(k)))


def plain_row(
    wq: ArrayLike,
    wk: ArrayLike,
    wv: ArrayLike,
    state: ArrayLike,
    control_norm: float,
    row: int = -1,
) -> Row:
    """Build a `Row` from plain matrices.

    Weights are [inputs, head size], and `state` is [rows, inputs]. Attention is causal.
    """
    wq, wk, wv, state = (np.asarray(matrix, dtype=np.float64) for matrix in (wq, wk, wv, state))
    visible = state[: range(len(state))[row] + 1]
    scale = 1 / math.sqrt(wq.shape[1])
    scores = visible @ wk @ (visible[-1] @ wq) * scale
    sigma_q, sigma_k, sigma_v = (float(np.linalg.norm(w, 2)) for w in (wq, wk, wv))
    state_norm = float(np.linalg.norm(state, axis=1).max())
    return Row(
        output=softmax(scores) @ visible @ wv,
        log_weight=float(logsumexp(scores)),
        alpha=sigma_q * sigma_k * control_norm * state_norm * scale,
        value_bound=sigma_v * control_norm,
    )


def split_output(
    wq: ArrayLike, wk: ArrayLike, wv: ArrayLike, control: ArrayLike, state: ArrayLike
) -> tuple[Array, Array]:
    """Split each state row's output into the control's part and the state's part."""
    wq, wk, wv, state = (np.asarray(matrix, dtype=np.float64) for matrix in (wq, wk, wv, state))
    rows = np.vstack([np.reshape(control, (-1, state.shape[1])), state])
    k = len(rows) - len(state)
    scores = state @ wq @ (rows @ wk).T / math.sqrt(wq.shape[1])
    weights = softmax(
        np.where(np.tri(len(state), len(rows), k, dtype=bool), scores, -np.inf), axis=1
    )
    return weights[:, :k] @ rows[:k] @ wv, weights[:, k:] @ state @ wv


def theorem_one(row: Row, target: ArrayLike, k: int) -> Certificate:
    """Test a target by the paper's first theorem.

    Unreachable if ⟨y*, ŷ⟩ ≤ 0 and ‖y* − ŷ g / (g + k e^α)‖ > σv Mu, as the proof gives it.
    """
    target = validate_target(target, row.output, k)
    product, output_norm, target_norm = float(target @ row.output), _norm(row.output), _norm(target)
    if product > 0:
        return Certificate(False, -math.inf, None)
    bound = row.value_bound + TOLERANCE * (row.value_bound + output_norm + target_norm)
    slack = _norm(target - expit(-row.log_odds(k)) * row.output) - bound
    if target_norm > bound:
        return Certificate(True, slack, math.inf)
    if _norm(target - row.output) <= bound:
        return Certificate(False, slack, None)
    # The state's share of attention at which the distance falls to the bound.
    room = bound**2 - target_norm**2
    share = room / (math.sqrt(product**2 + output_norm**2 * room) - product) if room else 0.0
    odds = math.inf if share <= 0 else -math.inf if share >= 1 else math.log(1 / share - 1)
    return Certificate(slack > 0, slack, _find_largest_below(odds - row.log_odds(1)))


def orthogonal_test(row: Row, target: ArrayLike, k: int) -> Certificate:
    """Test a target by the part of the output that is orthogonal to it.

    Unreachable if the part of ŷ orthogonal to y* is longer than k γ, with γ = σv Mu e^α / g.
    """
    length = _norm(project_out(row.output, validate_target(target, row.output, k)))
    length -= TOLERANCE * _norm(row.output)
    log_gamma = row.log_odds(1) + _log(row.value_bound * (1 + TOLERANCE))
    slack = length - (k * _exp(log_gamma) if k else 0)
    return Certificate(
        slack > 0, slack, _find_largest_below(_log(length) - log_gamma) if length > 0 else None
    )


def project_out(vector: Array, to: Array) -> Array:
    """Return the part of `vector` that is orthogonal to `to`."""
    unit = to / (_norm(to) or 1)
    part: Array = vector - (vector @ unit) * unit
    return part


def validate_target(target: ArrayLike, like: Array, k: int) -> Array:
    array = np.asarray(target, dtype=np.float64)
    if array.shape != like.shape or not np.isfinite(array).all():
        raise ValueError(f"the target should be {len(like)} finite numbers, one output of the head")
    if k < 0:
        raise ValueError("k cannot be negative")
    return array


def _find_largest_below(log_limit: float) -> float:
    """Find the largest whole number, 0 at least, that is less than e^log_limit."""
    if log_limit == math.inf:
        return math.inf
    return max(0, math.ceil(_exp(min(log_limit, 700))) - 1)


def _norm(vector: Array) -> float:
    return float(np.linalg.norm(vector))


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


def _exp(value: float) -> float:
    return math.exp(value) if value < 709 else math.inf
