"""Lays a batch out as one row of tokens, with no padding and no repeated beginnings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from sweeper.core.problem import Ids, Problem, Tokens
from sweeper.engines.ragged import find_starts, join_chosen, join_ranges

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
        return find_starts(self.lengths)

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
    trees = [problem.tree for problem, _ in batch]
    prefixes = list(dict.fromkeys(problem.before for problem, _ in batch))
    prefix_starts = dict(zip(prefixes, accumulate(map(len, prefixes), initial=0), strict=False))
    sizes = [
        (*prompts.shape, len(p.before), prefix_starts[p.before], len(p.after), len(p.tail))
        for p, prompts in batch
    ]
    counts, *columns = np.array(sizes).T
    # From here on there is an entry for each prompt. Its cells are its tokens and its tail's.
    requests = np.arange(len(batch)).repeat(counts)
    k, before, prefix_start, after, tail = (column[requests] for column in columns)
    cells, root = k + tail, k + after - 1
    starts = find_starts(cells)
    prompt_cells, node_cells = join_ranges(starts, k), join_ranges(starts + root, cells - root)
    tokens = np.empty(cells.sum(), np.int64)
    tokens[prompt_cells] = np.concatenate([prompts for _, prompts in batch], axis=None)
    tokens[join_ranges(starts + k, tail)] = join_chosen([p.tail for p, _ in batch], requests)
    positions = join_ranges(before, cells)
    depths = join_chosen([tree.node_depths for tree in trees], requests)
    positions[node_cells] = (before + root).repeat(cells - root) + depths

    sources = _share_beginnings(tokens, starts, k, requests)
    is_kept = sources == np.arange(len(sources))
    places = (is_kept.cumsum() - 1)[sources]

    # And from here on, one for each sequence.
    branches = np.array([len(tree.branches) for tree in trees])[requests]
    before, prefix_start, root, starts = np.repeat(
        [before, prefix_start, root, starts], branches, 1
    )
    nodes = join_chosen([tree.branch_sizes for tree in trees], requests)
    lengths = before + root + nodes
    paths, path_starts = np.empty(lengths.sum(), np.int64), find_starts(lengths)
    paths[join_ranges(path_starts, before)] = ~join_ranges(prefix_start, before)
    paths[join_ranges(path_starts + before, root)] = places[join_ranges(starts, root)]
    along = (starts + root).repeat(nodes) + join_chosen([t.branch_nodes for t in trees], requests)
    paths[join_ranges(path_starts + before + root, nodes)] = places[along]

    prompt_places, ends = places[prompt_cells], accumulate(prompts.size for _, prompts in batch)
    return Packing(
        ids=tokens[is_kept],
        positions=positions[is_kept],
        paths=paths,
        lengths=lengths,
        prefixes=[prefix for prefix in prefixes if prefix],
        target_rows=places[node_cells],
        prompt_rows=[
            prompt_places[end - prompts.size : end].reshape(prompts.shape)
            for (_, prompts), end in zip(batch, ends, strict=True)
        ],
    )


def _share_beginnings(tokens: Ids, starts: Ids, k: Ids, requests: Ids) -> Ids:
    """For each cell, the one that stands for it: prompts of a request share what they begin with."""
    cells, is_real = _padded_ranges(starts, k, starts)
    rows = np.column_stack([requests, tokens[cells]])
    order = np.lexsort(rows.T[::-1])  # which puts those that begin alike side by side
    cells, is_real, rows = cells[order], is_real[order], rows[order]
    differs = np.ones(cells.shape, np.bool_)
    differs[1:] = np.logical_or.accumulate(rows[1:] != rows[:-1], axis=1)[:, 1:]
    firsts = np.maximum.accumulate(differs * np.arange(len(rows))[:, None], axis=0)
    sources = np.arange(len(tokens))
    sources[cells[is_real]] = cells[firsts, np.arange(cells.shape[1])][is_real]
    return sources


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
