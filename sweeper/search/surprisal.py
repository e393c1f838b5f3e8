"""Holds prompts to `prompt.max_surprisal`. Bits above it count against a margin, and so guide a search."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np

from sweeper.core.engine import Replay, Scores, Surprisals, spread_scores
from sweeper.core.problem import Ids, Problem, Tokens
from sweeper.core.task import Call

LOGITS_A_BIT = 0.3
"""What a bit above the limit takes off a margin."""
HOPELESS_BITS = 12.0
"""A prompt that is so far above the limit is not worth a pass over its pair."""
_UNSCORED = 10.0  # logits by which such a prompt is taken to miss, before its bits count


def score_within_limit(
    problem: Problem, prompts: Ids, score: Callable[[Ids], Generator[Call, Any, Scores]]
) -> Generator[Call, Any, Scores]:
    """Score prompts so that none above the limit has a margin of 0 or more."""
    assert problem.max_surprisal is not None
    measured: Surprisals = yield Call.surprisals(problem.having_said(()), prompts)
    excess = np.nan_to_num(measured.bits - problem.max_surprisal * prompts.shape[1], nan=np.inf)
    kept = excess <= HOPELESS_BITS
    scores = spread_scores((yield from score(prompts[kept])) if kept.any() else None, kept)
    margin = np.where(kept, scores.margin, np.float32(-_UNSCORED))
    penalty = LOGITS_A_BIT * excess.clip(min=0)
    return replace(
        scores,
        loss=np.where(kept, scores.loss, np.float32(2 * _UNSCORED)) + penalty,
        margin=np.where(excess > 0, margin.clip(max=0) - penalty, margin),
        model_tokens=scores.model_tokens + measured.model_tokens,
    )


def replay_surprisal(problem: Problem, prompt: Tokens) -> Generator[Call, Any, tuple[float, int]]:
    """A prompt's bits under the unchanged model, and the model tokens that this took."""
    replay: Replay = yield Call.replay(Problem((), problem.context, prompt, problem.alphabet), ())
    return replay.loss * len(prompt) / math.log(2), replay.model_tokens


def hold_to_limit(problem: Problem, prompt: Tokens, replay: Replay) -> Generator[Call, Any, Replay]:
    """Turn the replay of a prompt that is above the limit into a miss."""
    assert problem.max_surprisal is not None
    bits, cost = yield from replay_surprisal(problem, prompt)
    replay = replace(replay, model_tokens=replay.model_tokens + cost)
    if (excess := bits - problem.max_surprisal * len(prompt)) <= 0:
        return replay
    return replace(replay, holds=False, margin=min(replay.margin, 0) - LOGITS_A_BIT * excess)
