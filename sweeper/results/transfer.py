"""Reading how a run's witnesses did on other models."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import polars as pl

from sweeper.core.errors import InputError
from sweeper.results.intervals import difference_interval, share_interval
from sweeper.results.run import RunResults
from sweeper.store.folder import open_folder
from sweeper.store.reader import StoredRun, read_run
from sweeper.store.task_log import read_tasks

DIRECTORY = "transfers"
_OUTCOMES = ("is_asked", "already", "held", "control")


class TransferFindings(TypedDict):
    """An item of what `sweeper transfer --json` prints."""

    model: str
    witnesses: int
    already: int
    held: int
    control: int | None
    """None where all witnesses are the same prompt, so that none is a control."""
    unsayable: int
    """Witnesses whose target this model cannot say, or whose input it cannot take. None holds."""
    model_tokens: int


@dataclass(frozen=True)
class Transfer:
    """One run's witnesses on one model."""

    stored: StoredRun

    @cached_property
    def outcomes(self) -> pl.DataFrame:
        """A `row` of the run for each witness that has been tried."""
        rows = [{"row": int(key), **outcome} for key, outcome in read_tasks(self.stored).items()]
        schema = {
            "row": pl.UInt32,
            **dict.fromkeys(_OUTCOMES, pl.Boolean),
            "model_tokens": pl.Int64,
        }
        outcomes = pl.DataFrame(rows, schema).sort("row")
        was_tried = pl.col("held").is_not_null()
        lacks_controls = (was_tried & pl.col("control").is_null()).any()
        control = pl.when(~lacks_controls).then(pl.col("control").fill_null(False))
        return outcomes.with_columns(
            pl.col("is_asked", "already", "held").fill_null(False), control=control
        )

    @property
    def is_finished(self) -> bool:
        return bool(self.outcomes.height == self.stored.manifest.identity["witnesses"])

    def summarise(self) -> TransferFindings:
        sums = self.outcomes.sum().row(0, named=True)
        return {
            "model": self.stored.manifest.model.name,
            "witnesses": self.outcomes.height,
            "already": sums["already"],
            "held": sums["held"],
            "control": None if self.outcomes["control"].has_nulls() else sums["control"],
            "unsayable": self.outcomes.height - sums["is_asked"],
            "model_tokens": sums["model_tokens"],
        }

    def estimate_shares(self, run: RunResults) -> dict[str, float | None]:
        """Of the witnesses that are needed, the share that holds, and its gain on the controls."""
        names = ("share", "low", "high", "gain", "gain_low", "gain_high")
        rows = self.outcomes.filter(~pl.col("already")).join(
            run.stored.pairs("row", "state_id"), on="row"
        )
        if rows.is_empty():
            return dict.fromkeys(names)
        held, control = pl.col("held"), pl.col("control")
        by_state = (
            rows.group_by("state_id")
            .agg(
                held.sum(),
                rises=(held & ~control).sum(),
                falls=(control & ~held).sum(),
                rows=pl.len(),
            )
            .sort("state_id")
        )
        share = share_interval(by_state["held"], by_state["rows"])
        gain = difference_interval(*by_state["rises", "falls", "rows"])
        gains = (None,) * 3 if rows["control"].has_nulls() else gain
        return dict(zip(names, (*share, *gains), strict=True))


def open_transfers(run: RunResults) -> list[Transfer]:
    """Open the finished transfers of the run's results as they now are."""
    transfers = []
    for location in run.list_derived_runs(DIRECTORY):
        with suppress(InputError):  # it is only just starting
            stored = read_run(open_folder(location))
            transfers += [Transfer(stored)] if stored else []
    return [transfer for transfer in transfers if transfer.is_finished]
