"""What an exploration and a verification return."""

from typing import TypedDict

from sweeper.results.curves import CurvePoint, UntriedLength


class ReachableCount(TypedDict):
    """How many tokens prompts of at most `k` tokens reach."""

    k: int
    size: int
    exact: bool


class ReachableToken(TypedDict):
    """A token with its shortest witness."""

    y_id: int
    y: str
    k: int
    prompt_ids: list[int]
    prompt: str
    typeable: bool
    margin: float


class Exploration(TypedDict):
    """What `sweeper explore --json` prints."""

    out: str | None
    x0: str
    x0_ids: list[int]
    vocabulary: int
    model_tokens: int
    sizes: list[ReachableCount]
    reachable: list[ReachableToken]


class MissedWitness(TypedDict):
    row: int
    pair_id: str
    k: int
    prompt_ids: list[int]
    y: str | None
    margin: float | None


class Verification(TypedDict):
    """What `sweeper verify --json` prints."""

    model: str
    dtype: str
    goal: str
    witnesses: int
    held: int
    missed: int
    misses: list[MissedWitness]
    curve: list[CurvePoint]
    untried: list[UntriedLength]
