"""Several answers as a tree of tokens, so that what they share is computed and counted once."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sweeper.core.goal import Tokens


class Tree:
    """A node is the beginning of an answer, and needs a row of logits. An edge is a token after one."""

    def __init__(self, answers: Sequence[Tokens], keeps_all: bool = False) -> None:
        """Unless it `keeps_all`, an answer that begins with another goes: to say it is to say that."""
        given = dict.fromkeys(answers)
        self.answers = [
            a for a in given if keeps_all or not any(a[:n] in given for n in range(1, len(a)))
        ]
        self.nodes = list(dict.fromkeys(a[:n] for a in self.answers for n in range(len(a))))
        inner = {node[:-1] for node in self.nodes if node}
        self.branches = [node for node in self.nodes if node not in inner]
        """Feeding the model these passes through every node."""
        self._numbers = {node: number for number, node in enumerate(self.nodes)}
        self.fed = tuple(node[-1] for node in self.nodes[1:])
        """The token that leads to each node but the root."""
        self.node_depths = [len(node) for node in self.nodes]
        self.branch_sizes = [len(branch) + 1 for branch in self.branches]
        self.branch_nodes = [node for branch in self.branches for node in self.nodes_on(branch)]
        """The nodes on each branch in turn. `branch_sizes` has how many."""
        edges = [*self.nodes[1:], *self.answers]
        self.edges = np.array(
            [
                [self._numbers[edge[:-1]] for edge in edges],
                [edge[-1] for edge in edges],
                [number >= len(self.fed) for number in range(len(edges))],
            ]
        )
        """[3, edges] Each one's node, its token, and whether it ends an answer."""
        self.edge_tokens = self.edges[1]
        self.depth = max(map(len, self.answers))
        self.paths = np.full((len(self.answers), self.depth), -1)
        """Each answer's edges."""
        for number, answer in enumerate(self.answers):
            inner_edges = [node - 1 for node in self.nodes_on(answer[:-1])[1:]]
            self.paths[number, : len(answer)] = [*inner_edges, len(self.fed) + number]

    def nodes_on(self, branch: Tokens) -> list[int]:
        return [self._numbers[branch[:n]] for n in range(len(branch) + 1)]

    def places(self, starts: Sequence[int]) -> list[int]:
        """Where each node's logits are, if those of each branch begin at its start."""
        place_of = {
            node: start + depth
            for branch, start in zip(self.branches, starts, strict=True)
            for depth, node in enumerate(self.nodes_on(branch))
        }
        return [place_of[node] for node in range(len(self.nodes))]

    def walk(self, tops: Sequence[int]) -> Tokens:
        """What greedy decoding says until it has given an answer or left them all."""
        said: Tokens = ()
        while said in self._numbers:
            said += (int(tops[self._numbers[said]]),)
        return said


tree_of = lru_cache(4096)(Tree)
