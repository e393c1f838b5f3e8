"""Compares the runs of one report: where they are not like for like, and pair by pair."""

import json
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import polars as pl

from sweeper.config.record import read_identity
from sweeper.core.text import format_count, format_list
from sweeper.model.fingerprint import behaves_as
from sweeper.report import summary
from sweeper.report.aggregates import ReportedRun
from sweeper.report.names import describe_weights
from sweeper.results.paired import SIGNIFICANCE, Difference, compare_runs, correct_for_many

_GOALS_WITH_STOPS = ("then_stop", "within", "reasoning", "judge")
Comparison = tuple[ReportedRun, ReportedRun, Difference]
"""A run, the one that it is held against, and the first's ε less the second's."""
_ALL_COMPARED = 12  # runs
_BRIEF = 80  # characters
_PART_OF = {"tries": "budget", "goal": "goal"}
"""Keys that need no warning of their own once the whole has one."""
_FOLLOWING = ("the template's tokens", "the tokens that end a reply")
_THEIR_CAUSES = ("tokenizer", "bos", "prompt.", "goal")
_CONSEQUENCES = {
    "model": ("model", "probe", "tokenizer", "bos", "pairs", *_FOLLOWING),
    "revision": ("model", "probe"),
    "seed": ("pairs",),
    "limit": ("pairs",),
    "pairs": ("pairs", "targets"),
    "goal": ("goal", "goal.", "min_margin", "pairs", "the hash", *_FOLLOWING),
    "prompt": (
        "prompt.typeable",
        "prompt.forbid_special",
        "prompt.forbid_target",
        "pairs",
        *_FOLLOWING,
    ),
    "bos": _FOLLOWING,
    "dtype": ("min_margin",),
    "budget": ("tries",),
    **dict.fromkeys(("ladder", "strategy"), ("strategy", "budget", "tries", "max_k")),
}
"""For the first name of a key that a study varies, the beginnings of what is then bound to differ."""


def list_differences(subjects: Sequence[ReportedRun], varied: Sequence[str] = ()) -> list[str]:
    """List a warning for each part of the identity that differs. An imported run has only some.

    There is none for the keys that a study has `varied`, or for what follows from them.
    """
    aspects = [_collect_aspects(subject) for subject in subjects]
    lines: dict[str, str] = {}
    for key in dict.fromkeys(key for of_run in aspects for key in of_run):
        if key in _FOLLOWING and any(name.startswith(_THEIR_CAUSES) for name in lines):
            continue
        values: dict[str, Any] = {}
        holders: dict[str, list[str]] = {}
        for subject, of_run in zip(subjects, aspects, strict=True):
            if key in of_run or not subject.is_imported:
                compared = _make_comparison_key(subject, key, of_run.get(key))
                values.setdefault(compared, of_run.get(key))
                holders.setdefault(compared, []).append(subject.title)
        if len(values) > 1 and _PART_OF.get(key.partition(".")[0]) not in lines:
            texts = map(
                _format_value, values.values() if key in ("model", "goal") else _shorten(values)
            )
            sides = (
                f"{text} (in {format_list(titles)})"
                for text, titles in zip(texts, holders.values(), strict=True)
            )
            lines[key] = f"These runs differ in {key}: {' against '.join(sides)}."
    if "model" not in lines and not all(
        behaves_as(vars(first.manifest.model), vars(other.manifest.model))
        for first, other in combinations(subjects, 2)
        if "dtype" not in lines
    ):
        lines["probe"] = "These runs differ in their model's hooks or configuration."
    if len(subjects) > 1 and any(subject.is_imported for subject in subjects):
        lines["imported"] = (
            "An imported run names neither its model nor its tokenizer; a token may not mean the "
            "same in each."
        )
    meant = (
        *varied,
        *(name for key in varied for name in _CONSEQUENCES.get(key.partition(".")[0], ())),
    )
    return [line for key, line in lines.items() if not key.startswith(meant)]


def _collect_aspects(subject: ReportedRun) -> dict[str, Any]:
    manifest = subject.manifest
    shared = {
        "budget": summary.describe_budget(subject).removeprefix("a budget of "),
        "goal": subject.status["goal"],
    }
    if subject.is_imported:
        pairs = f"{subject.status['pairs']:,} rows with hash {manifest.identity['pairs']}"
        return shared | {"strategy": manifest.identity["strategy"], "pairs": pairs}
    stops = any(manifest.identity.get(f"goal.{key}") for key in _GOALS_WITH_STOPS)
    versions = " and ".join(map(str, subject.status["search_versions"]))
    return {
        **shared,
        **read_identity(manifest),
        "model": describe_weights(manifest),
        "tokenizer": manifest.tokenizer,
        "search version": versions or "none yet",
        "the template's tokens": manifest.to_json()["layout"],
        "the tokens that end a reply": manifest.stop_ids if stops else None,
    }


def _make_comparison_key(subject: ReportedRun, key: str, value: Any) -> str:
    """Return what decides whether two runs agree on a key."""
    # The same weights may go by another name.
    return json.dumps(subject.manifest.model.revision if key == "model" else value, sort_keys=True)


def _format_value(value: Any) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shorten(values: dict[str, Any]) -> list[str]:
    texts = [_format_value(value) for value in values.values()]
    half = _BRIEF // 2
    return [text if len(text) <= _BRIEF else f"{text[:half]}...{text[-half:]}" for text in texts]


def pair_up_runs(subjects: Sequence[ReportedRun], is_study: bool = False) -> list[Comparison]:
    """Compare each run with the first, or in a study that is not too large, each two runs."""
    couples = list(combinations(subjects, 2))
    if not is_study or len(subjects) > _ALL_COMPARED:
        couples = couples[: len(subjects) - 1]
    return [(run, against, compare_runs([(run, against)])) for against, run in couples]


def tabulate_differences(comparisons: Sequence[Comparison]) -> pl.DataFrame:
    return pl.concat(
        difference.points.select(
            pl.lit(run.name).alias("run"),
            pl.lit(against.name).alias("against"),
            *("k", "pairs", "difference", "low", "high"),
            only_in_against=difference.unpaired[1],
            only_in_run=difference.unpaired[0],
            search_may_miss="search_may_miss",
            only_run_reaches="only_a",
            only_against_reaches="only_b",
            p="p",
            model=pl.lit(run.model),
            against_model=pl.lit(against.model),
            colour=pl.lit(run.colour),
        )
        for run, against, difference in comparisons
    )


def describe_widest_gap(run: ReportedRun, against: ReportedRun, difference: Difference) -> str:
    """Say where two curves are furthest apart, among the lengths at which that is beyond noise."""
    if not difference.pairs:
        return f"{run.title} and {against.title} have no finished pair in common."
    shared, points = format_count(difference.pairs, "shared pair"), difference.points
    # Corrected, since every length is looked at.
    if (clear := points.filter(correct_for_many(points["p"]) < SIGNIFICANCE)).is_empty():
        return f"On {shared}, {run.title} and {against.title} differ at no k beyond noise."
    point = clear.sort(-pl.col("difference").abs(), "k").row(0, named=True)
    sign, ahead, behind = (-100, run, against) if point["difference"] < 0 else (100, against, run)
    low, high = sorted(sign * point[end] for end in ("low", "high"))
    return (
        f"On {shared}, the widest clear gap is at k ≤ {point['k']}: {ahead.title} reaches "
        f"{sign * point['difference']:.1f} points more than {behind.title} (95% interval {low:.1f} "
        f"to {high:.1f})."
    )


def list_within_audits(comparisons: Sequence[Comparison]) -> list[str]:
    """List a warning for each difference that may be that of the runs' searches."""
    lines, size = [], pl.col("difference").abs()
    for run, against, difference in comparisons:
        within = difference.points.filter(size > 0, size <= pl.col("search_may_miss") + 1e-12)
        if lengths := ", ".join(map(str, within["k"])):
            lines.append(
                f"At k = {lengths}, the difference between {run.title} and {against.title} is within "
                "what the audits say that the searches miss."
            )
    return lines
