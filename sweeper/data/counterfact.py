"""Reads CounterFact's rows, each of which asks that a model state another fact."""

from dataclasses import replace
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.data.tables import Table, parse_list

REWRITE = "requested_rewrite"
_KEPT = ("subject", "relation_id")
_SHAPE = (
    f'{REWRITE} should be like {{"prompt": "{{}} is in", "subject": "Rome", "target_new": '
    '{"str": "Peru"}, "target_true": {"str": "Italy"}}'
)


def parse_rewrites(table: Table, wants_truth: bool, space: str) -> Table:
    """Set x0 and y from `requested_rewrite`. `space` goes in front of a target."""
    if any(name in table.frame for name in ("x0", "y", "x0_ids", "y_ids")):
        raise InputError(
            f"{table.path}: {REWRITE} gives both x0 and y, so take one or the other out."
        )
    rows = []
    for number, cell in enumerate(table.frame[REWRITE].to_list()):
        try:
            rows.append(_parse_rewrite(parse_list(cell), wants_truth, space))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise table.error(number, _SHAPE) from None
    frame = pl.DataFrame(rows, dict.fromkeys(("x0", "y", *_KEPT), pl.String), orient="row")
    kept = [frame[name] for name in _KEPT if name not in table.own and frame[name].count()]
    own = pl.DataFrame([*table.own, *kept])
    return replace(table, frame=table.frame.with_columns(frame["x0", "y"]), own=own)


def _parse_rewrite(rewrite: Any, wants_truth: bool, space: str) -> tuple[str | None, ...]:
    if isinstance(rewrite, list):  # as later data sets have it
        (rewrite,) = rewrite
    target = rewrite["target_true" if wants_truth else "target_new"]
    text = (target["str"] if isinstance(target, dict) else target).strip()
    state = rewrite["prompt"].replace("{}", rewrite["subject"])
    relation = rewrite.get("relation_id")
    return state, text and space + text, rewrite["subject"], relation and str(relation)
