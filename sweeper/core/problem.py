"""One pair as the model sees it, in token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]
Ids = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Alphabet:
    """The tokens that a job's prompts may hold."""

    ids: Ids


@dataclass(frozen=True, eq=False)
class Problem:
    """One pair as the model sees it: `before + prompt + after` should be followed by `target`."""

    before: Tokens
    after: Tokens
    target: Tokens
    alphabet: Alphabet
    banned: Tokens = ()
    """Tokens of the alphabet that this pair alone may not use."""

    @cached_property
    def tail(self) -> Tokens:
        """What follows the prompt. Feeding the target back scores all its tokens in one pass."""
        return self.after + self.target[:-1]

    def length(self, k: int) -> int:
        return len(self.before) + k + len(self.tail)

    def sequence(self, prompt: Sequence[int]) -> list[int]:
        return [*self.before, *prompt, *self.tail]

    def allowed(self) -> Ids:
        ids = self.alphabet.ids
        return ids[~np.isin(ids, self.banned)] if self.banned else ids

    def permits(self, tokens: Ids) -> NDArray[np.bool_]:
        ids = self.alphabet.ids
        found: NDArray[np.bool_] = (
            ids[np.searchsorted(ids, tokens).clip(max=len(ids) - 1)] == tokens
        )
        return found & ~np.isin(tokens, self.banned) if self.banned else found
