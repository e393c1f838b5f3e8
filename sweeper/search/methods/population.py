"""The prompts that a search has scored, with their merits."""

from collections.abc import Generator, Mapping
from typing import Any

from sweeper.core.problem import Tokens
from sweeper.search.effort import weigh_loss
from sweeper.search.interface import Context, Score
from sweeper.search.methods.openings import drop_duplicates


class Population:
    """It starts with the pair's earlier nearest misses of this length, and keeps their order."""

    def __init__(self, context: Context) -> None:
        self.merits: dict[Tokens, float] = {}
        self._loss_weight = weigh_loss(context.earlier, context.goal)
        tried = {a.prompt: a for a in context.earlier if len(a.prompt) == context.k}
        for attempt in tried.values():
            self.add(attempt.prompt, attempt.margin, attempt.loss)

    def add(self, prompt: Tokens, margin: float, loss: float) -> None:
        self.merits[prompt] = margin - self._loss_weight * loss if self._loss_weight else margin

    def score(self, prompts: list[Tokens]) -> Generator[Score, Any, bool]:
        """Score those that are new, and return whether any was."""
        if fresh := [prompt for prompt in drop_duplicates(prompts) if prompt not in self.merits]:
            scores = yield Score(fresh)
            for scored in zip(fresh, scores.margin.tolist(), scores.loss.tolist(), strict=True):
                self.add(*scored)
        return bool(fresh)

    def merge(self, parent: Tokens, places: Mapping[Tokens, int]) -> Tokens:
        """Give a prompt each place's best swap that helped it, as such gains often add up.

        `places` has the place at which each of its scored children differs from it.
        """
        tokens = list(parent)
        for child in sorted(places, key=self.merits.__getitem__):
            if self.merits[child] > self.merits[parent]:
                tokens[places[child]] = child[places[child]]
        return tuple(tokens)
