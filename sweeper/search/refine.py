"""GCG on shortlists: few candidates a gradient, always from the most promising prompt so far."""

import heapq
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sweeper.core.engine import Swaps
from sweeper.core.problem import Tokens
from sweeper.search.interface import Context, Gradient, Score, Search
from sweeper.search.openings import distinct, prepare

_TOP = 96
_SCAN_CHUNK = 64
_WIDEST = 4  # times its batch, where a GPU has room to spare


@dataclass(order=True)
class _Node:
    priority: float
    """Lowest first. It rises each time that the node is expanded."""
    prompt: Tokens
    swaps: Swaps | None = field(default=None, compare=False)


@dataclass
class _Frontier:
    context: Context
    pull: float
    heap: list[_Node] = field(default_factory=list)
    seen: set[Tokens] = field(default_factory=set)

    def score(self, prompts: list[Tokens]) -> Generator[Score, Any, bool]:
        """Returns whether any of them was new."""
        fresh = [prompt for prompt in distinct(prompts) if prompt not in self.seen]
        if not fresh:
            return False
        self.seen.update(fresh)
        scores = yield Score(fresh)
        for prompt, margin in zip(fresh, scores.margin.tolist(), strict=True):
            if np.isfinite(margin):
                heapq.heappush(self.heap, _Node(-margin, prompt))
        return True

    def children(self, prompt: Tokens, swaps: Swaps, count: int) -> list[Tokens]:
        """Unseen single swaps, each the best that is left at a random position."""
        rng = self.context.rng
        children: list[Tokens] = []
        for place in rng.integers(len(prompt), size=count).tolist():
            pulls = self.pull > 0 and len(prompt) > 1
            pulled = pulls and (prompt[place] in self.context.target or rng.random() < self.pull)
            ranked = (swaps.near_target if pulled else swaps.tokens)[place]
            unseen = (c for c in _swapped(prompt, place, ranked.tolist()) if c not in self.seen)
            if child := next((c for c in unseen if c not in children), None):
                children.append(child)
        return children


def _swapped(prompt: Tokens, place: int, tokens: list[int]) -> Iterator[Tokens]:
    return ((*prompt[:place], token, *prompt[place + 1 :]) for token in tokens)


def refine(
    context: Context,
    *,
    batch: int = 8,
    patience: float = 0.25,
    echo: bool = True,
    pull: float = 0.3,
) -> Search:
    """Runs until it is stopped.

    `patience` is the margin that a prompt forfeits at each step, and `pull` the share of swaps that
    also favour tokens like the target.
    """
    k, rng = context.k, context.rng
    made = yield from prepare(context)
    starts = [made.fit(context.warm_start, k)]
    if echo and not any(a.method == "refine" and a.k == k for a in context.earlier):
        starts += made.second()
    frontier = _Frontier(context, 0 if context.goal.avoid else pull)
    yield from frontier.score(starts)
    while True:
        if not frontier.heap:
            restarts = [tuple(row) for row in rng.choice(context.allowed, (batch, k)).tolist()]
            if not (yield from frontier.score(restarts)):
                return None  # a tiny alphabet is used up
            continue
        node = heapq.heappop(frontier.heap)
        node.swaps = node.swaps or (yield Gradient(node.prompt, _TOP))
        width = max(batch, min(node.swaps.room, _WIDEST * batch))
        if (yield from frontier.score(frontier.children(node.prompt, node.swaps, width))):
            node.priority += patience
            heapq.heappush(frontier.heap, node)


def scan(context: Context) -> Search:
    """Every one-token prompt, those that the gradient favours first."""
    swaps = yield Gradient(context.warm_start[-1:] or context.allowed[:1], len(context.allowed))
    order = swaps.tokens[0]
    for start in range(0, len(order), _SCAN_CHUNK):
        yield Score(order[start : start + _SCAN_CHUNK, None])
    return None
