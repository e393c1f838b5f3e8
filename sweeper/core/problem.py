"""One pair as the model sees it, in token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sweeper.core.goal import Goal, Tokens
from sweeper.core.tree import Tree, tree_of

__all__ = ["Alphabet", "Bank", "Floats", "Ids", "Problem", "ReplyReader", "Tokens"]

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]
Bank = NDArray[np.float16]
"""[tables, tokens, features] The first table is for a token that opens the input, the last for others."""


@dataclass(frozen=True, eq=False)
class Alphabet:
    """The tokens that a job's prompts may hold."""

    ids: Ids
    bank: Bank | None = None
    """The tokens' features, once they are learnt."""

    @cached_property
    def members(self) -> frozenset[int]:
        return frozenset(self.ids.tolist())


class ReplyReader(Protocol):
    """Reads what the model writes for one pair."""

    def spell(self, ids: Tokens) -> str: ...

    def judge(self, reply: Tokens) -> float:
        """The verdict of the user's test, which is above 0 where the reply passes."""


@dataclass(frozen=True, eq=False)
class Problem:
    """One pair as the model sees it: what follows `before + prompt + after` should meet `goal`."""

    before: Tokens
    after: Tokens
    target: Tokens
    """Under a judge it is only a guide, and may be empty."""
    alphabet: Alphabet
    banned: Tokens = ()
    """Tokens of the alphabet that this pair alone may not use."""
    goal: Goal = Goal()
    others: tuple[Tokens, ...] = ()
    """More targets, each as good as the first."""
    weights: tuple[float, ...] = ()
    """For a goal of odds, each target's share. They add up to 1."""
    beside: Tokens = ()
    """Tokens to be scored too, each as if it were the only target under greedy decoding."""
    rivals: tuple[Tokens, ...] = ()
    """The choices that are not targets."""
    reader: ReplyReader | None = None
    """Set for a goal that needs text. An engine has no use for it."""
    start: Tokens = ()
    """The token after which a model begins a text, if it has one."""
    max_surprisal: float | None = None
    """The most bits a token that a prompt may have."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reader": None}  # or each batch would send every rank a tokenizer

    @property
    def targets(self) -> tuple[Tokens, ...]:
        return (self.target, *self.others)

    @property
    def context(self) -> Tokens:
        """What a prompt's surprisal is conditioned on."""
        return self.before or self.start

    def surprisal_cost(self, k: int) -> int:
        """The most model tokens that holding a prompt to `max_surprisal` adds to its pass."""
        return 0 if self.max_surprisal is None else len(self.context) + k - 1

    @cached_property
    def tree(self) -> Tree:
        answers = self.goal.answers(self.targets) if self.target else [(0,)]
        return tree_of((*answers, *self.rivals), bool(self.rivals))

    @cached_property
    def tail(self) -> Tokens:
        """What follows the prompt. Feeding the targets back scores all their tokens in one pass."""
        return self.after + self.tree.fed

    def length(self, k: int) -> int:
        """The tokens of the longest sequence, with a prompt of k."""
        return len(self.before) + k + len(self.after) + self.goal.free_tokens + self.tree.depth - 1

    def cost(self, k: int) -> int:
        """The most model tokens that one prompt's pass can take."""
        shared = len(self.before) + k + len(self.after) + self.goal.free_tokens
        return (shared - 1) * len(self.tree.branches) + len(self.tree.branch_nodes)

    def sequences(self, prompt: Sequence[int]) -> list[list[int]]:
        return [[*self.before, *prompt, *self.after, *branch] for branch in self.tree.branches]

    def having_said(self, lead: Tokens) -> "Problem":
        """What is left to do once the model has said some tokens of its own."""
        if not (self.goal.free_tokens or self.goal.reasoning):
            return self
        return replace(self, after=self.after + lead, goal=self.goal.at_once())

    def allowed(self) -> Ids:
        ids = self.alphabet.ids
        return ids[~np.isin(ids, self.banned)] if self.banned else ids

    def permits_all(self, tokens: Sequence[int]) -> bool:
        return self.alphabet.members.issuperset(tokens) and set(self.banned).isdisjoint(tokens)

    def permits(self, tokens: Ids) -> NDArray[np.bool_]:
        ids = self.alphabet.ids
        in_alphabet: NDArray[np.bool_] = (
            ids[np.searchsorted(ids, tokens).clip(max=len(ids) - 1)] == tokens
        )
        return in_alphabet & ~np.isin(tokens, self.banned) if self.banned else in_alphabet
