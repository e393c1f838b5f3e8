"""Compares the runs of one report: where they are not like for like, and pair by pair."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import polars as pl

from sweeper.config.record import read_identity
from sweeper.model.fingerprint import behaves_as
from sweeper.report import summary
from sweeper.report.aggregates import ReportedRun
from sweeper.report.names import describe_weights
from sweeper.results.curves import is_missed
from sweeper.results.intervals import difference_interval

_BESIDE_THE_STATE = ("y", "y_any", "y_weights", "messages", "choices", "prefill")
_GOALS_WITH_STOPS = ("then_stop", "within", "reasoning", "judge")
_BRIEF = 80  # characters
_PART_OF = {"tries": "budget", "goal": "goal"}
"""Keys that need no warning of their own once the whole has one."""
_FOLLOWING = ("the template's tokens", "the tokens that end a reply")
_THEIR_CAUSES = ("tokenizer", "bos", "prompt.", "goal")


def list_differences(subjects: Sequence[ReportedRun]) -> list[str]:
    """List a warning for each part of the identity that differs. An imported run has only some."""
    aspects = [_collect_aspects(subject) for subject in subjects]
    lines: dict[str, str] = {}
    for key in dict.fromkeys(key for of_run in aspects for key in of_run):
        if key in _FOLLOWING and any(name.startswith(_THEIR_CAUSES) for name in lines):
            continue
        values: dict[str, Any] = {}
        for subject, of_run in zip(subjects, aspects, strict=True):
            if key in of_run or not subject.is_imported:
                values.setdefault(
                    _make_comparison_key(subject, key, of_run.get(key)), of_run.get(key)
                )
        if len(values) > 1 and _PART_OF.get(key.partition(".")[0]) not in lines:
            texts = values.values() if key == "model" else _shorten(values)
            lines[key] = (
                f"These runs differ in {key}: {' against '.join(map(_format_value, texts))}."
            )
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
    return list(lines.values())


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


@dataclass(frozen=True)
class Difference:
    """How two runs differ on the pairs that they share."""

    pairs: int
    unpaired: tuple[int, int]
    """The finished pairs that only the first run has, and that only the other has."""
    points: pl.DataFrame
    """For each k, ε of the other run less ε of the first."""


def compare_pairs(first: ReportedRun, other: ReportedRun) -> Difference:
    """Compare ε at each k on the distinct pairs that both runs have finished."""
    left, right = (
        subject.rows.filter(pl.col("status") != "failed").unique("pair_id", maintain_order=True)
        for subject in (first, other)
    )
    tokenizers = {subject.manifest.tokenizer for subject in (first, other)}
    if len(tokenizers - {None}) == 2:
        both = _join_by_text(_add_texts(first, left), _add_texts(other, right))
    else:
        both = left["pair_id", "state_id", "k"].join(right["pair_id", "k"], on="pair_id")
    unpaired, points, slacks = (left.height - both.height, right.height - both.height), [], []
    for k in sorted({*first.lengths} & {*other.lengths}) if both.height else ():
        before, after = is_missed(k), is_missed(k, "k_right")
        by_state = both.group_by("state_id").agg(
            rises=(after & ~before).sum(), falls=(before & ~after).sum(), rows=pl.len()
        )
        interval = difference_interval(*by_state.sort("state_id")["rises", "falls", "rows"])
        points.append((k, both.height, *interval, *unpaired))
        # Only the search of the run that reaches less can have made the difference.
        slacks.append(_bound_misses(other if interval[0] > 0 else first, k))
    names = ["k", "pairs", "difference", "low", "high", "only_in_against", "only_in_run"]
    frame = pl.DataFrame(points, names, orient="row")
    frame = frame.with_columns(search_may_miss=pl.Series(slacks, dtype=pl.Float64))
    return Difference(both.height, unpaired, frame)


def _bound_misses(subject: ReportedRun, k: int) -> float | None:
    """The most by which, with 95% confidence, its audit's effort would lower a run's ε(k)."""
    points = subject.audit["curve"] if subject.audit else []
    return next((point["epsilon"] - point["low"] for point in points if point["k"] == k), None)


def list_comparison_warnings(subjects: Sequence[ReportedRun]) -> list[str]:
    """List all that a reader must know before comparing these runs."""
    return [*list_differences(subjects), *_list_within_audits(subjects)]


def _list_within_audits(subjects: Sequence[ReportedRun]) -> list[str]:
    """List a warning for each run whose difference from the first may be that of their searches."""
    lines = []
    for other in subjects[1:] if any(subject.audit for subject in subjects) else ():
        if (difference := compare_pairs(subjects[0], other)).pairs:
            size = pl.col("difference").abs()
            within = difference.points.filter(size > 0, size <= pl.col("search_may_miss") + 1e-12)
            if lengths := ", ".join(map(str, within["k"])):
                lines.append(
                    f"At k = {lengths}, the difference between {other.title} and {subjects[0].title} "
                    "is within what the audits say that the searches miss."
                )
    return lines


def _add_texts(subject: ReportedRun, rows: pl.DataFrame) -> pl.DataFrame:
    texts = subject.run.stored.pairs("row", "x0", *_BESIDE_THE_STATE)
    return rows.join(texts, on="row", maintain_order="left")


def _join_by_text(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    """Match equal texts, then those whose states differ by one leading space. No row is used twice.

    A SentencePiece tokenizer supplies that space itself, so its state is written without it.
    """
    matches = []
    for left_lead, right_lead in (("", ""), (" ", ""), ("", " ")):
        keyed_left, keyed_right = (
            rows.select("pair_id", "state_id", "k", text=_spell_pair(lead)).unique(
                "text", keep="first", maintain_order=True
            )
            for rows, lead in ((left, left_lead), (right, right_lead))
        )
        matches.append(matched := keyed_left.join(keyed_right, on="text"))
        left = left.join(matched, on="pair_id", how="anti", maintain_order="left")
        right = right.join(
            matched, left_on="pair_id", right_on="pair_id_right", how="anti", maintain_order="left"
        )
    return pl.concat(matches)


def _spell_pair(lead: str) -> pl.Expr:
    """Spell a pair as text.

    It is null where that breaks off inside a character, which could be any.
    """
    state = (pl.lit(lead) + pl.col("x0")).alias("x0")
    text = pl.struct(state, *_BESIDE_THE_STATE).struct.json_encode()
    return pl.when(~text.str.contains("\ufffd")).then(text)
