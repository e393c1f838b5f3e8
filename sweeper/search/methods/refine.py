"""GCG on shortlists: few candidates a gradient, always from the most promising prompt so far."""

import heapq
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sweeper.core.engine import TopKGradients
from sweeper.core.problem import Tokens
from sweeper.search.effort import count_phrase_tokens, read_logit_scale
from sweeper.search.interface import Context, Gradient, Score, Search
from sweeper.search.methods.openings import drop_duplicates, prepare_openings

_TOP = 96
_SCAN_CHUNK = 64


@dataclass(order=True)
class _Node:
    priority: float
    """Lowest first. It starts as the merit's opposite, and rises when the node is expanded in vain."""
    prompt: Tokens
    swaps: TopKGradients | None = field(default=None, compare=False)


@dataclass
class _Frontier:
    context: Context
    pull: float
    answers: set[int]
    """Tokens that stand for the target. In their place, only tokens like it are tried."""
    loss_weight: float
    """A long target's margin is that of its worst token alone, so progress on the rest counts too."""
    heap: list[_Node] = field(default_factory=list)
    merits: dict[Tokens, float] = field(default_factory=dict)

    def add(self, prompt: Tokens, margin: float, loss: float) -> None:
        self.merits[prompt] = margin - self.loss_weight * loss if self.loss_weight else margin
        if np.isfinite(margin):
            heapq.heappush(self.heap, _Node(-self.merits[prompt], prompt))

    def score(self, prompts: list[Tokens]) -> Generator[Score, Any, bool]:
        """Returns whether any of them was new."""
        if fresh := [prompt for prompt in drop_duplicates(prompts) if prompt not in self.merits]:
            scores = yield Score(fresh)
            for scored in zip(fresh, scores.margin.tolist(), scores.loss.tolist(), strict=True):
                self.add(*scored)
        return bool(fresh)

    def children(self, prompt: Tokens, swaps: TopKGradients, count: int) -> dict[Tokens, int]:
        """Unseen single swaps, each the best that is left at a random place, with that place."""
        rng = self.context.rng
        children: dict[Tokens, int] = {}
        for place in np.resize(rng.permutation(len(prompt)), count).tolist():
            pulls = self.pull > 0 and len(prompt) > 1
            pulled = pulls and (prompt[place] in self.answers or rng.random() < self.pull)
            ranked = (swaps.near_target if pulled else swaps.tokens)[place]
            unseen = (c for c in _swapped(prompt, place, ranked.tolist()) if c not in self.merits)
            if child := next((c for c in unseen if c not in children), None):
                children[child] = place
        return children

    def merged(self, prompt: Tokens, children: dict[Tokens, int]) -> Tokens:
        """With each place's best swap that helped, as such gains often add up."""
        tokens = list(prompt)
        for child in sorted(children, key=self.merits.__getitem__):
            if self.merits[child] > self.merits[prompt]:
                tokens[children[child]] = child[children[child]]
        return tuple(tokens)


def _swapped(prompt: Tokens, place: int, tokens: list[int]) -> Iterator[Tokens]:
    return ((*prompt[:place], token, *prompt[place + 1 :]) for token in tokens)


def refine(
    context: Context,
    *,
    batch: int = 6,
    patience: float = 0.2,
    echo: bool = True,
    pull: float = 0.3,
    merge: bool = True,
) -> Search:
    """Runs until it is stopped.

    `patience` is what a prompt forfeits at each step, as a share of the scale of the logits, and `pull`
    the share of swaps that also favour tokens like the target.
    """
    k, rng = context.k, context.rng
    openings = yield from prepare_openings(context)
    answers = {token for answer in openings.answers for token in answer}
    phrase = count_phrase_tokens(context.earlier)
    frontier = _Frontier(context, 0 if context.goal.avoid or phrase else pull, answers, phrase)
    tried = [attempt for attempt in context.earlier if len(attempt.prompt) == k]
    for attempt in {attempt.prompt: attempt for attempt in tried}.values():
        frontier.add(attempt.prompt, attempt.margin, attempt.loss)
    yield from frontier.score([openings.fit(context.warm_start, k)])
    if echo and not phrase and not any(attempt.method == "refine" for attempt in tried):
        yield from frontier.score(openings.second())
    while True:
        if not frontier.heap:
            restarts = [tuple(row) for row in rng.choice(context.allowed, (batch, k)).tolist()]
            if not (yield from frontier.score(restarts)):
                return None  # a tiny alphabet is used up
            continue
        node = heapq.heappop(frontier.heap)
        node.swaps = node.swaps or (yield Gradient(node.prompt, _TOP))
        children = frontier.children(node.prompt, node.swaps, batch)
        if (yield from frontier.score(list(children))):
            if merge:
                yield from frontier.score([frontier.merged(node.prompt, children)])
            node.priority += patience * read_logit_scale(context.earlier)
            heapq.heappush(frontier.heap, node)


def scan(context: Context) -> Search:
    """Every one-token prompt, those that the gradient favours first."""
    swaps = yield Gradient(context.warm_start[-1:] or context.allowed[:1], len(context.allowed))
    order = swaps.tokens[0]
    for start in range(0, len(order), _SCAN_CHUNK):
        yield Score(order[start : start + _SCAN_CHUNK, None])
    return None
