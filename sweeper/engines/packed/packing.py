"""Lays a batch out as one row of tokens, with no padding and no repeated beginnings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sweeper.core.problem import Ids, Problem, Tokens

_GROUP_SPREAD = 1.35  # attention is padded within a group: longest sequence over shortest


@dataclass(frozen=True)
class LengthGroup:
    """Sequences of similar length, which go through torch's attention together."""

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
        columns, prefixes = np.arange(keys), self.prefixes[:, None]
        cached = np.where(columns < prefixes, columns - prefixes, length)
        positions = np.where(columns < keys - length, cached, columns - (keys - length))
        behind = np.arange(length)[:, None] - positions[:, None]
        visible: NDArray[np.bool_] = (behind >= 0) & (behind < (window or keys))
        return visible[:, None]


@dataclass(frozen=True)
class Packing:
    """A batch as one row. A sequence is a prompt with one branch of its problem's tree."""

    ids: Ids
    positions: Ids
    paths: Ids
    """Where each sequence's tokens are, one sequence after the other.

    A token of the row is given by its place. The nth token of all the `prefixes` is given as ~n.
    """
    lengths: Ids
    """[sequences] With their prefixes."""
    prefixes: list[Tokens]
    target_rows: Ids
    prompt_rows: list[Ids]

    @cached_property
    def starts(self) -> Ids:
        """[sequences] Where each begins in `paths`."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def by_length(self) -> tuple[list[LengthGroup], Ids]:
        """The groups, and for each place in the row one of their flattened queries that is it."""
        cached = np.add.reduceat(self.paths < 0, self.starts)
        places = np.where(self.paths < 0, len(self.ids) + ~self.paths, self.paths)
        groups, owners, offset = [], np.empty_like(self.ids), 0
        for members in _similar_lengths(self.lengths - cached):
            starts, prefixes = self.starts[members], cached[members]
            # Padding repeats a sequence's own first token, so another pair's NaN cannot leak in.
            firsts = starts + prefixes
            queries, is_real = _padded_ranges(firsts, self.lengths[members] - prefixes, firsts)
            keys = np.hstack([_padded_ranges(starts, prefixes, firsts)[0], queries])
            owners[places[queries[is_real]]] = offset + np.flatnonzero(is_real)
            offset += queries.size
            groups.append(LengthGroup(places[queries], places[keys], prefixes))
        return groups, owners


def pack(batch: Sequence[tuple[Problem, Ids]]) -> Packing:
    """Pack what follows each problem's `before`, whose keys and values come from a cache."""
    # Lists, since most requests are a few short prompts, on which a NumPy call costs more.
    ids, positions, paths, lengths, target_rows = (list[int]() for _ in range(5))
    prompt_rows = []
    prefixes: dict[Tokens, list[int]] = {}
    cached = 0
    for problem, prompts in batch:
        before, tail, tree, k = problem.before, problem.tail, problem.tree, prompts.shape[1]
        if before not in prefixes:
            prefixes[before] = [~n for n in range(cached, cached + len(before))]
            cached += len(before)
        prefix, root = prefixes[before], k + len(problem.after) - 1
        depths = [*range(root), *(root + len(node) for node in tree.nodes)]
        tail_positions = [len(before) + depth for depth in depths[k:]]
        branches = [[root + node for node in tree.nodes_on(branch)] for branch in tree.branches]
        trie: dict[tuple[int, int], int] = {}
        prompt_places = []
        for prompt in prompts.tolist():
            places, parent = [], -1
            for position, token in enumerate(prompt, len(before)):
                parent = trie.setdefault((parent, token), len(ids))
                if parent == len(ids):
                    ids.append(token)
                    positions.append(position)
                places.append(parent)
            prompt_places += places
            places += range(len(ids), len(ids) + len(tail))
            ids += tail
            positions += tail_positions
            target_rows += places[root:]
            for branch in branches:
                paths += prefix + places[:root] + [places[index] for index in branch]
                lengths.append(len(before) + root + len(branch))
        prompt_rows.append(_as_ids(prompt_places).reshape(prompts.shape))
    return Packing(
        ids=_as_ids(ids),
        positions=_as_ids(positions),
        paths=_as_ids(paths),
        lengths=_as_ids(lengths),
        prefixes=[before for before in prefixes if before],
        target_rows=_as_ids(target_rows),
        prompt_rows=prompt_rows,
    )


def _as_ids(numbers: list[int]) -> Ids:
    return np.array(numbers, dtype=np.int64)


def _similar_lengths(lengths: Ids) -> list[Ids]:
    """The indices of the lengths, in groups, the shortest first."""
    order, groups = np.argsort(lengths, kind="stable"), []
    while len(order):
        count = np.searchsorted(lengths[order], _GROUP_SPREAD * lengths[order[0]], side="right")
        groups.append(order[:count])
        order = order[count:]
    return groups


def _padded_ranges(starts: Ids, lengths: Ids, fillers: Ids) -> tuple[Ids, NDArray[np.bool_]]:
    """[ranges, the longest] Each range followed by its filler, and which entries are not fillers."""
    steps = np.arange(lengths.max())
    is_real = steps < lengths[:, None]
    return np.where(is_real, starts[:, None] + steps, fillers[:, None]), is_real
