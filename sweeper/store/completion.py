"""How far a run has come, and which of its rows make an unbiased curve."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from sweeper.store.manifest import Extent
from sweeper.store.outcomes import read_outcomes
from sweeper.store.snapshot import Snapshot


@dataclass(frozen=True)
class RunView:
    """Each pair's outcome within one extent of a run."""

    extent: Extent
    by_pair: pl.DataFrame
    in_curve: pl.Series
    """For each row: whether it lies in the finished prefix of the extent's seeded order."""
    is_finished: bool


class Completion:
    """Tells how far a run has come, now and as its curve shows it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._manifest = snapshot, snapshot.run.manifest

    @cached_property
    def current(self) -> RunView:
        return self._make_view(Extent(len(self._manifest.budgets), self._manifest.growth))

    @cached_property
    def shown(self) -> RunView:
        """That of the curve: while a run is being extended, the run as it was."""
        if self.current.is_finished or self._manifest.extends is None:
            return self.current
        earlier = self._make_view(self._manifest.extends)
        larger = earlier.in_curve.sum() > self.current.in_curve.sum()
        return earlier if earlier.is_finished or larger else self.current

    def _make_view(self, extent: Extent) -> RunView:
        by_pair = read_outcomes(self._snapshot, extent.levels)
        rows = self._snapshot.run.pairs("order", "place", "growth")
        within = rows["growth"] <= extent.growth
        pending = rows["place"].filter(
            within & (by_pair["status"] == "pending").gather(rows["order"])
        )
        # Past the first pending pair, easy ones are too common among those that are finished.
        in_curve = within if pending.is_empty() else within & (rows["place"] < pending.min())
        return RunView(extent, by_pair, in_curve, pending.is_empty())
