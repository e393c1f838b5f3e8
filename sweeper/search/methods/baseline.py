"""The search that any other should beat."""

import numpy as np

from sweeper.search.interface import Context, Score, Search


def random(context: Context, *, batch: int = 16) -> Search:
    """From a random prompt, swap one token at random, and keep the swap if the loss falls."""
    rng, k = context.rng, context.k
    best, best_loss = rng.choice(context.allowed, k), np.inf
    while True:
        prompts = np.tile(best, (batch, 1))
        prompts[np.arange(batch), rng.integers(k, size=batch)] = rng.choice(context.allowed, batch)
        losses = (yield Score(prompts)).loss
        if losses.min() <= best_loss:
            best, best_loss = prompts[losses.argmin()], losses.min()
