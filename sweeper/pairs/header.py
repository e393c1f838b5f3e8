"""Which of a table's columns are wanted, under whatever names it gives them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweeper.core.errors import InputError, suggestion

HEADER_WITHIN = 20  # rows

Rows = Iterator[tuple[int, Mapping[str, Any]]]
"""The number of a line in the file (0 if it has none), and that row's cells."""
Places = dict[str, int]


def normalised(cell: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(cell).lstrip("\ufeff").strip().lower())


def row_error(path: Path, row: int, line: int, problem: str) -> InputError:
    return InputError(f"{path}, row {row + 1}{f' (line {line})' if line else ''}: {problem}.")


def padding_problem(heading: str, cell: str) -> str | None:
    """Say so if a cell has a space on the same side as its heading: it may be padding, or text."""
    sides = [(heading[:1], cell[:1]), (heading[-1:], cell[-1:])]
    if not any(above.isspace() and below.isspace() for above, below in sides):
        return None
    return (
        f"the header has spaces around {heading!r}, so those of {cell[:40]!r} may be padding or "
        "text; remove the spaces beside the separators, in the header and in every row, and keep "
        "only those that belong to the text"
    )


class Header:
    def __init__(
        self,
        path: Path,
        names: Mapping[str, str],
        renamed: Mapping[str, str],
        needed: int,
        extra: Collection[str] = (),
    ) -> None:
        """`names` maps each accepted header, in lower case, to our name for it.

        `renamed` is the job's `pairs.columns`, which may be written either way round.
        """
        self.path, self._ours = path, list(dict.fromkeys(names.values()))
        self.renamed = dict(self._ours_first(*entry) for entry in renamed.items())
        self.names = {name: ours for name, ours in names.items() if ours not in self.renamed}
        self.names |= {normalised(theirs): ours for ours, theirs in self.renamed.items()}
        self.needed = needed
        """How many known names make a row the header. One alone could be a title."""
        self.extra = extra
        self.ignored: dict[str, None] = {}

    @property
    def first_name(self) -> str:
        """What a text with no header at all is taken for."""
        return next(name for name, ours in self.names.items() if ours == self._ours[0])

    def match(self, cells: Sequence[Any]) -> Places:
        places: Places = {}
        for place, cell in enumerate(cells):
            name = None if cell is None else self.names.get(normalised(cell))
            if name in places:
                first = cells[places[name]]
                raise InputError(
                    f"{self.path}: the columns '{first}' and '{cell}' both mean {name}."
                )
            if name is not None:
                places[name] = place
        return places

    def adopt(self, cells: Sequence[Any]) -> Places:
        """Like `match`, for the row that is the header."""
        places = self.match(cells)
        for place, cell in enumerate(cells):
            heading = "" if cell is None else str(cell).strip()
            if heading and (name := normalised(heading)) not in self.names:
                self.ignored[heading] = None
                if name in self.extra:
                    places.setdefault(name, place)
        return places

    def repeats(self, cells: Sequence[Any], header: Sequence[Any]) -> bool:
        """Whether a row is the header of a second table, as where two files were joined."""
        texts = [str(cell or "").lstrip("\ufeff") for cell in cells]
        # With a space in front, a cell is a target, whatever it spells.
        names = {self.names.get(normalised(cell)) for cell in texts if cell == cell.strip()}
        return texts == list(header) or len(names - {None}) >= 2

    def absent(self, first_row: Sequence[Any] = ()) -> InputError:
        seen = ", ".join(str(cell)[:30] for cell in first_row[:8] if cell)
        wanted = self._ours[: self.needed]
        wording = " and ".join(self.renamed.get(name, name) for name in wanted)
        return InputError(
            f"{self.path} has no header with the column{'s' * (self.needed > 1)} {wording}"
            + (f"; it starts with: {seen}. " if seen else ". ")
            + f"For other names, add --set pairs.columns.{wanted[0]}=NAME."
        )

    def _ours_first(self, key: str, value: str) -> tuple[str, str]:
        if key not in self._ours and value not in self._ours:
            raise InputError(
                f"pairs.columns: we have no column '{key}'. {suggestion(key, self._ours)}"
            )
        return (key, value) if key in self._ours else (value, key)
