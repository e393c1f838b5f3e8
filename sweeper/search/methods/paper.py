"""The two searches of Algorithm 1, making the choices that the authors' program makes."""

import numpy as np

from sweeper.search.interface import Context, Gradient, Score, Search

_SCAN_CHUNK = 4096


def greedy(context: Context) -> Search:
    """Back-generation: try every token in front of the prompt, and keep the lowest loss."""
    prompt = np.array(context.warm_start if len(context.warm_start) < context.k else (), dtype=int)
    while len(prompt) < context.k:
        losses = []
        for start in range(0, len(context.allowed), _SCAN_CHUNK):
            tokens = context.allowed[start : start + _SCAN_CHUNK]
            scores = yield Score(np.column_stack([tokens, np.tile(prompt, (len(tokens), 1))]))
            losses.append(scores.loss)
        prompt = np.insert(prompt, 0, context.allowed[np.concatenate(losses).argmin()])
    return prompt


def gcg(context: Context, *, steps: int = 34, top: int = 128, batch: int = 768) -> Search:
    """Greedy coordinate gradient: move to the best of many random single swaps, even uphill."""
    rng, kept = context.rng, np.array(context.warm_start[-context.k :], dtype=int)
    prompt = np.concatenate([rng.choice(context.allowed, context.k - len(kept)), kept])
    for _ in range(steps):
        swaps = yield Gradient(prompt, top)
        positions = rng.integers(context.k, size=batch)
        choices = rng.integers(swaps.tokens.shape[1], size=batch)
        candidates = np.tile(prompt, (batch, 1))
        candidates[np.arange(batch), positions] = swaps.tokens[positions, choices]
        scores = yield Score(candidates)
        prompt = candidates[scores.loss.argmin()]
    return prompt
