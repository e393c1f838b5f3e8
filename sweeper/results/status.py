"""The shape of a run's status, also before the run can be opened."""

from typing import Any, TypedDict, cast

from sweeper.results.audit import AuditFindings
from sweeper.results.curves import (
    CurvePoint,
    UntriedLength,
)
from sweeper.store import outcomes


class FailedRow(TypedDict):
    row: int
    error: str
    traceback: str | None


class Extension(TypedDict):
    """The curve so far of a run that is being extended."""

    curve: list[CurvePoint]
    curve_pairs: int


class LiveStatus(TypedDict):
    """What the run's driver last reported, if one is running."""

    running: bool
    replicas: int
    replicas_waiting: int | None
    replicas_lost: int | None
    tokens_per_second: float | None
    seconds_left: float | None


class Status(LiveStatus):
    """What `sweeper status --json` prints. docs/results.md describes it."""

    pairs: int
    states: int
    reached: int
    not_reached: int
    pending: int
    failed: int
    model_tokens: int | None
    withdrawn_tokens: int
    analysis_tokens: int
    budget: int | None
    budgets: list[int | None]
    tries: dict[str, int] | None
    goal: str | None
    curve: list[CurvePoint]
    untried: list[UntriedLength]
    curve_pairs: int
    curve_budgets: list[int | None]
    extension: Extension | None
    epsilon_1_lower_bound: float | None
    audit: AuditFindings | None
    ended: str | None
    engines: list[str]
    search_versions: list[int]
    failures: list[FailedRow]
    damaged_parts: list[str]
    stranger_parts: list[str]


def summarise_live(live: dict[str, Any] | None) -> LiveStatus:
    figures = live or {}
    return {
        "running": live is not None,
        "replicas": figures.get("replicas", 0),
        "replicas_waiting": figures.get("replicas_waiting"),
        "replicas_lost": figures.get("replicas_lost"),
        "tokens_per_second": figures.get("tokens_per_second"),
        "seconds_left": figures.get("seconds_left"),
    }


def make_starting_status(live: dict[str, Any]) -> Status:
    """Make the status of a run that is still ranking its targets, from what its driver reports."""
    counts = ("states", "model_tokens", "withdrawn_tokens", "analysis_tokens", "curve_pairs")
    lists = ("budgets", "curve", "curve_budgets", "failures", "engines", "search_versions")
    blank = {
        **dict.fromkeys((*counts, *outcomes.STATUSES), 0),
        **dict.fromkeys(("pairs", "pending"), live["pairs_to_come"]),
        **dict.fromkeys(("budget", "tries", "epsilon_1_lower_bound", "extension")),
        **dict.fromkeys(("ended", "goal", "audit")),
        **{name: [] for name in (*lists, "untried", "damaged_parts", "stranger_parts")},
        **summarise_live(live),
    }
    return cast(Status, blank)
