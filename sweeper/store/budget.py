"""What a pair may spend, and in which unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Budget:
    """The most that one pair may spend: a number of model tokens, or of tries."""

    limit: int | None
    """The number that names it in a job and in a run folder; None where there is no cap."""
    tries: int | None = None
    """Set where `limit` is no count of tokens, and only stands for so many tries."""
    has_long_targets: bool = False
    """Whether some pair got more tries than that, for its target's length."""

    @classmethod
    def of(cls, limit: int | None, tries: Mapping[str, int] | None) -> Self:
        """`tries` is the identity's or the status's: which `budget` stands for a `count` of tries."""
        if tries and tries["budget"] == limit:
            return cls(limit, tries["count"], bool(tries.get("grows")))
        return cls(limit)

    @property
    def unit(self) -> Literal["model tokens", "tries"]:
        return "model tokens" if self.tries is None else "tries"

    @property
    def amount(self) -> int | None:
        """How many of its unit it is."""
        return self.limit if self.tries is None else self.tries

    def __str__(self) -> str:
        note = " (T/3 times that for a target of T ≥ 5 tokens)" * self.has_long_targets
        return f"{format_limit(self.amount)} {self.unit}{note}"


@dataclass(frozen=True)
class BudgetSchedule:
    """The rising budgets that each pair of a run goes through. A level is a place among them."""

    levels: tuple[Budget, ...]

    @classmethod
    def of(cls, limits: Sequence[int | None], tries: Mapping[str, int] | None = None) -> Self:
        return cls(tuple(Budget.of(limit, tries) for limit in limits))

    @property
    def limits(self) -> list[int | None]:
        return [budget.limit for budget in self.levels]

    @property
    def tags(self) -> list[str]:
        """What the attempts of each level carry: all the limits up to it, on which they depend."""
        words = [str(limit or "none") for limit in self.limits]
        return [" ".join(words[: level + 1]) for level in range(len(words))]

    def find_level(self, needed: int | None, start: int) -> int | None:
        """Find the first level from `start` on that affords a pair's next rung, if any does."""
        for level in range(start, len(self.levels)):
            if needed is not None and needed <= (self.levels[level].limit or needed):
                return level
        return None

    def end_at(self, last: Budget) -> "BudgetSchedule":
        """Return the levels below `last`, and then `last`: the schedule of a raise, or of a repeat."""
        below = (b for b in self.levels if b.limit and last.limit and b.limit < last.limit)
        return BudgetSchedule((*below, last))

    def begins_with(self, other: "BudgetSchedule") -> bool:
        return self.limits[: len(other.levels)] == other.limits

    def format_limits(self) -> str:
        """Give the numbers that --budget takes, with no unit."""
        return ", then ".join(map(format_limit, self.limits))

    def __str__(self) -> str:
        if all(budget.tries is None for budget in self.levels):
            return f"{self.format_limits()} model tokens"
        return ", then ".join(map(str, self.levels))


def format_limit(limit: int | None) -> str:
    return f"{limit:,}" if limit else "none"
