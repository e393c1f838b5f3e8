"""The page's table of pairs, each with a few lines of plain transformers that replay it."""

import math
from collections.abc import Sequence
from typing import Any

import polars as pl

from sweeper.core.privacy import redact_error
from sweeper.report.aggregates import MOST_ROWS, ReportedRun
from sweeper.report.snippet import ReplaySnippet

_LONGEST_CELL = 200
_AS_THEY_ARE = (
    *("row", "status", "k", "in_curve", "x0", "prompt", "prompt_ids", "input_ids"),
    *("typeable", "spells_target", "said", "nearest_prompt_ids"),
    *("choices", "prefill", "reasoning", "base_reasoning", "base_said"),
    *("margin", "margin_drops", "prompt_surprisal"),
)


def make_table_data(subjects: Sequence[ReportedRun]) -> dict[str, Any]:
    """Collect the rows of the page's table.

    Where there are too many rows, the runs share the room, and each gives its first.
    """
    room, shown = MOST_ROWS, {}
    for done, subject in enumerate(sorted(subjects, key=lambda subject: subject.status["pairs"])):
        shown[subject.name] = subject.first_results.head(room // (len(subjects) - done))
        room -= shown[subject.name].height
    return {
        "runs": [_describe_run(subject, shown[subject.name]) for subject in subjects],
        "left_out": sum(subject.status["pairs"] for subject in subjects) - (MOST_ROWS - room),
    }


def _describe_run(subject: ReportedRun, rows: pl.DataFrame) -> dict[str, Any]:
    snippet, checks, described = ReplaySnippet(subject.manifest), dict[str, int](), []
    own_names = subject.run.stored.own_columns.values()
    for row in rows.iter_rows(named=True):
        check = checks.setdefault(snippet.format_check(row), len(checks))
        own = {name: str(row[name])[:_LONGEST_CELL] for name in own_names if row[name] is not None}
        more = {"check": check, "own": own}
        described.append(_describe_row(row, snippet) | {k: v for k, v in more.items() if v})
    return {
        "title": subject.title,
        "names_model": not subject.is_imported,
        "loading": snippet.loading,
        "checks": list(checks),
        "tokens": dict(subject.token_texts.rows()),
        "rows": described,
    }


def _describe_row(row: dict[str, Any], snippet: ReplaySnippet) -> dict[str, Any]:
    """Return a row without what is null or would not be shown, to keep the page small."""
    texts, ids = row["y_any"] or [row["y"]], row["y_any_ids"] or [row["y_ids"]]
    cells = {
        **{name: row[name] for name in _AS_THEY_ARE},
        "error": row["error"] and redact_error(row["error"]),
        "x0_ids": None if row["x0"] else row["x0_ids"],
        "targets": [target for target in zip(texts, ids, strict=True) if target[1]],
        "wanted": None if row["k"] is None else snippet.format_wanted(row),
    }
    if not all(map(math.isfinite, (cells["margin"] or 0, cells["prompt_surprisal"] or 0))):
        cells |= dict.fromkeys(
            ("margin", "margin_drops", "prompt_surprisal")
        )  # JSON has no infinity
    return {name: value for name, value in cells.items() if value is not None}
