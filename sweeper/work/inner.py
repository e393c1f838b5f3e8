"""A sweep in a folder inside a run's, which tells more about that run and leaves its curve alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from sweeper.planning.plan import Plan
from sweeper.planning.setting import Setting
from sweeper.store.columns import to_parquet
from sweeper.store.destination import Destination
from sweeper.store.writer import Writer


@dataclass(frozen=True)
class InnerSweep:
    setting: Setting
    pairs: pl.DataFrame
    destination: Destination
    fields: Mapping[str, Any]
    """Its own keys of the manifest."""

    @property
    def longest_pair(self) -> int:
        return Plan(self.setting, self.pairs, []).longest_pair

    def save(self, writer: Writer) -> None:
        pairs = None if self.destination.stored else to_parquet(self.pairs)
        writer.save({**self.setting.description(), **self.fields}, pairs)
