"""Lays a batch out as one row of tokens, with no padding and no repeated beginnings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sweeper.core.problem import Ids, Problem, Tokens

_GROUP_SPREAD = 1.35  # attention is padded within a group: longest sequence over shortest


@dataclass(frozen=True)
class Group:
    """Sequences of similar length, which go through attention together."""

    queries: Ids
    """[sequences, length] Places in the packed row."""
    keys: Ids
    """[sequences, keys] Places in the packed row followed by the cached prefixes."""
    prefixes: Ids
    """[sequences] How many of the keys are a sequence's own prefix, which comes first."""

    def mask(self, window: int | None, always: bool) -> NDArray[np.bool_] | None:
        """[sequences, 1, length, keys], or None where attention is simply causal."""
        length, keys = self.queries.shape[1], self.keys.shape[1]
        if keys == length and (window or length) >= length and not always:
            return None
        # Positions count from the first query, so a prefix's are negative.
        columns, own = np.arange(keys), self.prefixes[:, None]
        cached = np.where(columns < own, columns - own, length)
        positions = np.where(columns < keys - length, cached, columns - (keys - length))
        behind = np.arange(length)[:, None] - positions[:, None]
        visible: NDArray[np.bool_] = (behind >= 0) & (behind < (window or keys))
        return visible[:, None]


@dataclass(frozen=True)
class Packing:
    ids: Ids
    positions: Ids
    groups: list[Group]
    owners: Ids
    """For each place in the row, one of the groups' flattened queries that stands for it."""
    prefixes: list[Tokens]
    target_rows: Ids
    prompt_rows: list[Ids]


def pack(batch: Sequence[tuple[Problem, Ids]]) -> Packing:
    """Pack what follows each problem's `before`, whose keys and values come from a cache."""
    places, ids, positions, sequences = [], [], [], []
    size = 0
    for problem, prompts in batch:
        count, k = prompts.shape
        shared, heads = _share_beginnings(prompts)
        tails = heads + np.arange(count * len(problem.tail)).reshape(count, -1)
        own = np.hstack([shared, tails])
        tokens = np.empty(heads + tails.size, dtype=np.int64)
        tokens[shared], tokens[tails] = prompts, problem.tail
        columns = np.empty_like(tokens)
        tree, root = problem.tree, k + len(problem.after) - 1
        depths = [*range(root), *(root + len(node) for node in tree.nodes)]
        columns[own] = len(problem.before) + np.array(depths)
        places.append(own + size)
        for branch in tree.branches:
            on_branch = [*range(root), *(root + node for node in tree.nodes_on(branch))]
            sequences.append((problem.before, places[-1][:, on_branch]))
        ids.append(tokens)
        positions.append(columns)
        size += len(tokens)

    prefixes = list(dict.fromkeys(problem.before for problem, _ in batch if problem.before))
    starts = dict(zip(prefixes, size + np.cumsum([0, *map(len, prefixes)]), strict=False))
    cached = [starts.get(before, 0) + np.arange(len(before)) for before, _ in sequences]
    groups, owners = _group_by_length([own for _, own in sequences], cached, size)
    pairs = list(zip(batch, places, strict=True))
    return Packing(
        ids=np.concatenate(ids),
        positions=np.concatenate(positions),
        groups=groups,
        owners=owners,
        prefixes=prefixes,
        target_rows=np.concatenate([own[:, -len(p.tree.nodes) :].ravel() for (p, _), own in pairs]),
        prompt_rows=[own[:, : prompts.shape[1]] for (_, prompts), own in pairs],
    )


def _share_beginnings(prompts: Ids) -> tuple[Ids, int]:
    """Number the nodes of the prompts' trie: [prompts, k] places, and how many there are."""
    nodes: dict[tuple[int, int], int] = {}
    places = []
    for prompt in prompts.tolist():
        node = -1
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes))
            places.append(node)
    return np.array(places, dtype=np.int64).reshape(prompts.shape), len(nodes)


def _group_by_length(places: list[Ids], cached: list[Ids], size: int) -> tuple[list[Group], Ids]:
    members: list[list[int]] = []
    for request in sorted(range(len(places)), key=lambda i: places[i].shape[1]):
        if (
            not members
            or places[request].shape[1] > _GROUP_SPREAD * places[members[-1][0]].shape[1]
        ):
            members.append([])
        members[-1].append(request)

    groups, owners, offset = [], np.empty(size, dtype=np.int64), 0
    for requests in members:
        queries = _stack_padded([places[i] for i in requests])
        prefix = _stack_padded([np.tile(cached[i], (len(places[i]), 1)) for i in requests])
        real = queries >= 0
        owners[queries[real]] = offset + np.flatnonzero(real)
        offset += queries.size
        # Padding repeats a sequence's own first token, so another pair's NaN cannot leak in.
        keys = np.hstack([prefix, queries])
        first = queries[:, :1]
        groups.append(
            Group(
                np.where(real, queries, first),
                np.where(keys >= 0, keys, first),
                (prefix >= 0).sum(axis=1),
            )
        )
    return groups, owners


def _stack_padded(blocks: list[Ids]) -> Ids:
    stacked = np.full((sum(map(len, blocks)), max(block.shape[1] for block in blocks)), -1)
    first = 0
    for block in blocks:
        stacked[first : first + len(block), : block.shape[1]] = block
        first += len(block)
    return stacked
