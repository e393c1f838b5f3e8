"""Recognises a table's header, and maps its headings to our column names."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from sweeper.core.errors import InputError, format_suggestion
from sweeper.data.own_columns import list_own

MAX_HEADER_ROW = 20  # title rows may stand above it
LETTER_COLUMNS = tuple("abcdefghij")
"""The headings of an exam that has a column for each choice."""
WHOLE_PAIRS = ("conversations", "requested_rewrite")
"""Columns that each hold both a state and its target."""
CELLS = "cells"
"""Our name for a whole row, as one JSON object under the file's own headings."""

Rows = Iterator[tuple[int, Mapping[str, Any]]]
"""The number of a line in the file (0 if it has none), and that row's cells."""
Kept = Literal["all", "unread"] | None
"""Which of a row's cells go into its `CELLS`."""
Positions = dict[str, int]
"""Our name for each wanted column, and its index in a row."""


class NoHeader(InputError):
    """No row of a table has the headings that are looked for."""


def normalise_heading(cell: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(cell).lstrip("\ufeff").strip().lower())


def _name_columns(cells: Sequence[Any]) -> list[str]:
    """Return a header's headings, with a number after each that is a repeat."""
    names, counts = [], Counter[str]()
    for cell in cells:
        name = "" if cell is None else str(cell).lstrip("\ufeff").strip()
        counts[name] += 1
        names.append(f"{name}_{counts[name]}" if name and counts[name] > 1 else name)
    return names


def may_be_a_number(name: str, columns: Collection[str]) -> bool:
    """Whether a column that is otherwise text may hold the index of a choice."""
    return name == "y" and any(other in columns for other in ("choices", "options", "a"))


def row_error(path: Path, row: int, line: int, problem: str) -> InputError:
    """Make the error for a row, which counts from 0 here and from 1 in the message."""
    return InputError(f"{path}, row {row + 1}{f' (line {line})' if line else ''}: {problem}.")


def diagnose_padding(heading: str, cell: str) -> str | None:
    """Return a complaint if a cell has a space on the same side as its heading, or else None."""
    sides = [(heading[:1], cell[:1]), (heading[-1:], cell[-1:])]
    if not any(above.isspace() and below.isspace() for above, below in sides):
        return None
    return (
        f"the header has spaces around {heading!r}, so those of {cell[:40]!r} may be padding or "
        "text; remove the spaces beside the separators, in the header and in every row, and keep "
        "only those that belong to the text"
    )


class Header:
    """The columns that a table should have. It remembers the other headings that it meets."""

    def __init__(
        self,
        path: Path,
        names: Mapping[str, str],
        renamed: Mapping[str, str],
        min_matches: int,
        extra: Collection[str] = (),
        keeps_cells: Kept = None,
    ) -> None:
        """`names` maps each accepted header, in lower case, to our name for it.

        `renamed` is the job's `pairs.columns`, which may be written either way round.
        """
        self.path, self._columns = path, list(dict.fromkeys(names.values()))
        self.renamed = dict(self._orient(*entry) for entry in renamed.items())
        self.names = {name: ours for name, ours in names.items() if ours not in self.renamed}
        self.names |= {normalise_heading(theirs): ours for ours, theirs in self.renamed.items()}
        self.min_matches = min_matches
        """How many known names make a row the header. One alone could be a title."""
        self.extra, self.keeps_cells = extra, keeps_cells
        self.headings: dict[str, str] = {}
        """The file's own for each wanted column."""
        self.ignored: dict[str, None] = {}

    @property
    def first_name(self) -> str:
        """The heading that a text with no header at all is taken to have."""
        return next(name for name, ours in self.names.items() if ours == self._columns[0])

    def match(self, cells: Sequence[Any]) -> Positions:
        """Find the wanted columns among a row's cells."""
        positions: Positions = {}
        for position, cell in enumerate(cells):
            name = None if cell is None else self.names.get(normalise_heading(cell))
            if name in positions:
                first = cells[positions[name]]
                raise InputError(
                    f"{self.path}: the columns '{first}' and '{cell}' both mean {name}."
                )
            if name is not None:
                positions[name] = position
        return positions

    def is_header(self, cells: Sequence[Any]) -> bool:
        known = self.match(cells)
        return len(known) >= self.min_matches or any(name in known for name in WHOLE_PAIRS)

    def register(self, cells: Sequence[Any]) -> Positions:
        """Take a row as the header: find its wanted and extra columns, and note the ignored ones."""
        positions = self.match(cells)
        self.headings |= {name: str(cells[at]).strip() for name, at in positions.items()}
        for position, heading in enumerate(_name_columns(cells)):
            if heading and (name := normalise_heading(heading)) not in self.names:
                self.ignored[heading] = None
                if name in self.extra:
                    positions.setdefault(name, position)
        return positions

    def keep_cells(self, headings: Sequence[Any], cells: Sequence[Any]) -> dict[str, str]:
        """Return a row's `CELLS`, if they are wanted."""
        if not (self.keeps_cells == "all" or (self.keeps_cells and self.ignored)):
            return {}
        names = _name_columns(headings)
        named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if self.keeps_cells == "unread":
            named = {
                name: named[name] for name in list_own([n for n in named if n in self.ignored])
            }
        return {CELLS: json.dumps(named, default=str)}

    def is_repeated(self, cells: Sequence[Any], header: Sequence[Any]) -> bool:
        """Tell whether a row is the header of a second table, as where two files were joined."""
        texts = [str(cell or "").lstrip("\ufeff") for cell in cells]
        # With a space in front, a cell is a target, whatever it spells.
        names = {self.names.get(normalise_heading(cell)) for cell in texts if cell == cell.strip()}
        return texts == list(header) or len(names - {None}) >= 2

    def not_found_error(self, first_row: Sequence[Any] = ()) -> InputError:
        """Make the error for a table in which no row is the header."""
        seen = ", ".join(str(cell)[:30] for cell in first_row[:8] if cell)
        wanted = self._columns[: self.min_matches]
        wording = " and ".join(self.renamed.get(name, name) for name in wanted)
        return NoHeader(
            f"{self.path} has no header with the column{'s' * (self.min_matches > 1)} {wording}"
            + (f"; it starts with: {seen}. " if seen else ". ")
            + f"For other names, add --set pairs.columns.{wanted[0]}=NAME."
        )

    def _orient(self, key: str, value: str) -> tuple[str, str]:
        """Order an entry of `pairs.columns` as (our name, the file's name)."""
        if key not in self._columns and value not in self._columns:
            raise InputError(
                f"pairs.columns: we have no column '{key}'. {format_suggestion(key, self._columns)}"
            )
        return (key, value) if key in self._columns else (value, key)
