"""Cells that hold a list."""

import ast
import json
from contextlib import suppress
from typing import Any

from sweeper.core.errors import InputError
from sweeper.model.vocabulary import surrogate_problem


def parsed(cell: Any) -> Any:
    """The list that a cell spells, or else the cell itself."""
    # pandas writes a list into a CSV as Python would print it.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            cell = parse(cell) if isinstance(cell, str) and cell else cell
    _refuse_surrogates(cell)  # an escape in the cell's text has only now become one
    return cell


def _refuse_surrogates(cell: Any) -> None:
    values = [cell]
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values.extend(value.items())
        elif isinstance(value, list | tuple):
            values.extend(value)
        elif isinstance(value, str) and (problem := surrogate_problem(value)):
            raise InputError(f"a list {problem}")
