"""Cells that hold a list."""

import ast
import json
from contextlib import suppress
from typing import Any


def parsed(cell: Any) -> Any:
    """The cell itself, if it is not the text of a list."""
    # pandas writes a list into a CSV as Python would print it.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            cell = parse(cell) if isinstance(cell, str) and cell else cell
    return cell
