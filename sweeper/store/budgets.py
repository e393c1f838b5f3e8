"""The budgets that each pair of a run goes through in turn. A level is a place in that list."""

from collections.abc import Mapping, Sequence

Budgets = Sequence[int | None]
"""Rising; or `[None]` for a ladder that takes no budget."""


def tags(budgets: Budgets) -> list[str]:
    """What the attempts of each level carry: all the budgets up to it, on which they depend."""
    return [" ".join(str(b or "none") for b in budgets[: i + 1]) for i in range(len(budgets))]


def from_tag(tag: str) -> list[int | None]:
    return [None if word == "none" else int(word) for word in tag.split()]


def level_affording(budgets: Budgets, needed: int | None, start: int) -> int | None:
    """The first level from `start` on that gives a pair more work, if any does."""
    if needed is None:
        return None
    return next((i for i in range(start, len(budgets)) if needed <= (budgets[i] or needed)), None)


def ending_at(budgets: Budgets, budget: int | None) -> list[int | None]:
    """The budgets after one is raised or lowered."""
    return [*(b for b in budgets if b and budget and b < budget), budget]


def shared_levels(one: Budgets, other: Budgets) -> int:
    return len(set(tags(one)) & set(tags(other)))


def in_words(budgets: Budgets) -> str:
    return ", then ".join(f"{budget:,}" if budget else "none" for budget in budgets)


def with_units(budgets: Budgets, tries: Mapping[str, int] | None) -> str:
    """`tries` says which `budget`, if any, stands for a `count` of tries."""
    if not tries or tries["budget"] not in budgets:
        return f"{in_words(budgets)} model tokens"
    count = f"{tries['count']:,} tries"
    count += " (T/3 times that for a target of T ≥ 5 tokens)" * bool(tries.get("grows"))
    return ", then ".join(
        count if budget == tries["budget"] else f"{budget:,} model tokens" for budget in budgets
    )
