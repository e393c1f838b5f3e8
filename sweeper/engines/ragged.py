"""Lists of unlike lengths, laid end to end so that one NumPy call serves a whole batch."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from sweeper.core.problem import Ids


def find_starts(lengths: Ids) -> Ids:
    """Where each list begins."""
    ends: Ids = lengths.cumsum()
    return ends - lengths


def join_ranges(starts: Ids | int, lengths: Ids) -> Ids:
    """The ranges of these starts and lengths, one after the other."""
    offsets = (starts - find_starts(lengths)).repeat(lengths)
    return offsets + np.arange(len(offsets))


def join_chosen(lists: Sequence[Sequence[int]], chosen: Ids) -> Ids:
    """The lists at these indices, one after the other."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    joined = np.fromiter(chain.from_iterable(lists), np.int64)
    return joined[join_ranges(find_starts(lengths)[chosen], lengths[chosen])]
