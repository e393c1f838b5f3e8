"""GCG on shortlists: few candidates a gradient, always from the most promising prompt so far."""

import heapq
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sweeper.core.engine import TopKGradients
from sweeper.core.problem import Tokens
from sweeper.search.effort import count_phrase_tokens, read_logit_scale
from sweeper.search.interface import Context, Gradient, Neighbours, Score, Search
from sweeper.search.methods.openings import prepare_openings
from sweeper.search.methods.population import Population

_TOP = 96
_SYNONYMS = 32
_REWORDED = 0.7  # the share of swaps in a phrase's prompt, which is mostly made of its words
_SCAN_CHUNK = 64


@dataclass(order=True)
class _Node:
    priority: float
    """Lowest first. It starts as the merit's opposite, and rises when the node is expanded in vain."""
    prompt: Tokens
    swaps: TopKGradients | None = field(default=None, compare=False)


class _Frontier(Population):
    def __init__(self, context: Context, pull: float, answers: set[int], reword: float) -> None:
        """`answers` are tokens that stand for the target. In their place, only like ones are tried."""
        self.context, self.pull, self.answers = context, pull, answers
        self.reword = reword
        self.heap: list[_Node] = []
        self._synonyms: dict[int, list[int]] = {}
        super().__init__(context)

    def add(self, prompt: Tokens, margin: float, loss: float) -> None:
        super().add(prompt, margin, loss)
        if np.isfinite(margin):
            heapq.heappush(self.heap, _Node(-self.merits[prompt], prompt))

    def children(self, node: _Node, count: int) -> Generator[Any, Any, list[Tokens]]:
        """Unseen single swaps, each the best that is left at a random place."""
        prompt = node.prompt
        children: list[Tokens] = []
        for place in np.resize(self.context.rng.permutation(len(prompt)), count).tolist():
            ranked = yield from self._shortlist(node, place)
            unseen = (c for c in _swapped(prompt, place, ranked) if c not in self.merits)
            if child := next((c for c in unseen if c not in children), None):
                children.append(child)
        return children

    def _shortlist(self, node: _Node, place: int) -> Generator[Any, Any, list[int]]:
        """Tokens for a place: those like the one that is there, or those that the gradient favours."""
        rng, token = self.context.rng, node.prompt[place]
        if self.reword and rng.random() < self.reword:
            if token not in self._synonyms:
                self._synonyms[token] = (yield Neighbours(token, _SYNONYMS)).tolist()
            return self._synonyms[token]
        node.swaps = node.swaps or (yield Gradient(node.prompt, _TOP))
        pulls = self.pull > 0 and len(node.prompt) > 1
        pulled = pulls and (token in self.answers or rng.random() < self.pull)
        ranked = node.swaps.near_target if pulled else node.swaps.tokens
        tokens: list[int] = ranked[place].tolist()
        return tokens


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
    pull = 0 if context.goal.avoid or phrase else pull
    frontier = _Frontier(context, pull, answers, _REWORDED if phrase else 0)
    tried = [attempt for attempt in context.earlier if len(attempt.prompt) == k]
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
        children = yield from frontier.children(node, batch)
        if (yield from frontier.score(children)):
            if merge:
                yield from frontier.score([frontier.merge(node.prompt, children)])
            node.priority += patience * read_logit_scale(context.earlier)
            heapq.heappush(frontier.heap, node)


def scan(context: Context) -> Search:
    """Every one-token prompt, those that the gradient favours first."""
    swaps = yield Gradient(context.warm_start[-1:] or context.allowed[:1], len(context.allowed))
    order = swaps.tokens[0]
    for start in range(0, len(order), _SCAN_CHUNK):
        yield Score(order[start : start + _SCAN_CHUNK, None])
    return None
