"""The prompts that a search has scored, with their merits."""

from collections.abc import Generator, Iterable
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

    def merge(self, parent: Tokens, children: Iterable[Tokens]) -> Tokens:
        """Give a prompt the swaps of those of its scored children that beat it."""
        better = (child for child in children if self.merits[child] > self.merits[parent])
        return merge_swaps(parent, sorted(better, key=self.merits.__getitem__))


def merge_swaps(parent: Tokens, children: Iterable[Tokens]) -> Tokens:
    """Make all the children's swaps at once, as their gains often add up. At a place, the last wins."""
    tokens = list(parent)
    for child in children:
        for place, token in enumerate(child):
            if token != parent[place]:
                tokens[place] = token
    return tuple(tokens)
