"""A search with no gradients: a regression on the prompts scored so far picks the next tokens."""

import math
from collections import Counter
from collections.abc import Iterator
from heapq import nlargest

import numpy as np

from sweeper.core.problem import Ids, Tokens
from sweeper.search.effort import count_phrase_tokens, read_logit_scale
from sweeper.search.interface import Context, Search, Suggest
from sweeper.search.methods.openings import prepare_openings
from sweeper.search.methods.population import Population

_PARENTS = 32
_ROUND_SHARE = 8  # a round adds one prompt for every so many that have been scored
_SPARE = 16  # tokens asked for beyond a round's, as some make prompts that are known


class _Pedigree(Population):
    """Also counts each prompt's children, which lower its rank as a parent."""

    def __init__(self, context: Context, patience: float) -> None:
        super().__init__(context)
        self.patience, self.children = patience, Counter[Tokens]()

    def swap(self, shortlists: list[Ids], places: list[int]) -> dict[Tokens, Tokens]:
        """New prompts with their parents. Each has the next listed token at one of the places."""
        parents = nlargest(_PARENTS, self.merits, self.merits.__getitem__)
        ranks = [self._rank(parent) for parent in parents]
        queues: list[Iterator[int]] = [iter(tokens.tolist()) for tokens in shortlists]
        swaps: dict[Tokens, Tokens] = {}
        for place in places:
            parent = parents[chosen := ranks.index(max(ranks))]
            self.children[parent] += 1
            ranks[chosen] = self._rank(parent)
            for token in queues[place]:
                child = (*parent[:place], token, *parent[place + 1 :])
                if child not in self.merits and child not in swaps:
                    swaps[child] = parent
                    break
        return swaps

    def merge_best(self, swaps: dict[Tokens, Tokens]) -> Tokens:
        best = max(swaps.values(), key=self.merits.__getitem__)
        return self.merge(best, (child for child, parent in swaps.items() if parent == best))

    def _rank(self, parent: Tokens) -> float:
        return self.merits[parent] - self.patience * math.log1p(self.children[parent])


def surrogate(context: Context, *, batch: int = 12, patience: float = 0.1) -> Search:
    """Runs until it is stopped. It needs the token bank.

    `batch` is the fewest prompts in a round. `patience` is what a prompt forfeits as its children
    multiply, as a share of the scale of the logits.
    """
    k, rng = context.k, context.rng
    openings, phrase = (yield from prepare_openings(context)), count_phrase_tokens(context.earlier)
    population = _Pedigree(context, patience * read_logit_scale(context.earlier))
    echoes = [] if phrase else openings.second()
    yield from population.score([openings.fit(context.warm_start, k), *echoes])
    while True:
        prompts, merits = list(population.merits), list(population.merits.values())
        # A long prompt gains by many small steps, and a short one by finding the right token.
        count = max(batch, len(prompts) // (_ROUND_SHARE * math.ceil(k / 2)))
        shortlists = yield Suggest(prompts, merits, count + _SPARE)
        places = np.resize(rng.permutation(k), count).tolist()
        if swaps := population.swap(shortlists, places):
            yield from population.score(list(swaps))
            yield from population.score([population.merge_best(swaps)])
            continue
        yield from population.score(
            list(map(tuple, rng.choice(context.allowed, (count, k)).tolist()))
        )
        if len(population.merits) == len(prompts):
            return None  # a tiny alphabet is used up
