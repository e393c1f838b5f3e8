"""An import: a run folder made of one of the authors' result tables."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from sweeper.data.pair_frame import add_pair_ids, hash_pairs
from sweeper.execution.stage import Stage
from sweeper.experiments.base import Experiment
from sweeper.results.published import read_published
from sweeper.search.ladders import PAPER
from sweeper.store.budget import BudgetSchedule
from sweeper.store.columns import ATTEMPT_COLUMNS, IDS, digest, to_parquet
from sweeper.store.directory import RunDirectory
from sweeper.store.manifest import ModelRecord, check_identity


class ImportExperiment(Experiment[str]):
    """Each row keeps its own result, even where a pair appears twice. It gives the run's folder."""

    kind = "import"

    def __init__(self, table: Path, out: str) -> None:
        self._table, self._out = table, out

    def validate(self) -> None:
        self._rows = rows = read_published(self._table).with_row_index("row")
        is_theirs = set(rows["method"].drop_nulls()) <= {"base", "greedy", "gcg", "None_"}
        self._identity = {
            "pairs": hash_pairs(rows),
            "results": digest(rows.select("k", "prompt_ids").write_json().encode()),
            "strategy": "paper" if is_theirs else "unknown",
        }
        self.directory = RunDirectory(self._out, self.kind)
        if (stored := self.directory.manifest) is not None:
            check_identity(self.directory.folder, stored.identity, self._identity)

    def stages(self) -> Iterator[Stage]:
        """Write the run. There is no work for a model."""
        rows, writer = self._rows, self.writer
        pairs = add_pair_ids(rows.select("row", "x0_ids", "y_ids", "x0", "y"), seed=0).with_columns(
            order=pl.col("row"), source=pl.lit(None, pl.String), setup_tokens=pl.lit(0, pl.Int64)
        )
        fields = {
            "identity": self._identity,
            "model": ModelRecord(),
            "imported_from": self._table.name,
            "local_paths": {"imported": str(self._table.resolve())},
            "lengths": PAPER.lengths,
        }
        writer.save(fields, None if writer.stored else to_parquet(pairs))
        snapshot, log = writer.open_log()
        if snapshot.frame(["order"]).is_empty():
            writer.persist(lambda: log.append(_make_attempts(rows, pairs["pair_id"])))
        return iter(())

    def result(self) -> str:
        return self._out


def _make_attempts(rows: pl.DataFrame, pair_ids: pl.Series) -> pl.DataFrame:
    free = (pl.col("k") == 0).fill_null(False)
    base = rows.select(
        order="row",
        attempt=0,
        method=pl.lit("base"),
        k=0,
        reached=free,
        prompt_ids=pl.lit([], dtype=IDS),
        loss="base_loss",
        rank=pl.when(free).then(0),
        witness_k=pl.when(free).then(0),
        prompt=pl.when(free).then(pl.lit("")),
    )
    prompted = rows.filter(pl.col("k") > 0).select(
        "method", "k", "prompt_ids", "loss", order="row", attempt=1, reached=True, witness_k="k"
    )
    both = pl.concat([pl.DataFrame(schema=ATTEMPT_COLUMNS), base, prompted], how="diagonal_relaxed")
    return both.with_columns(
        pair_id=pair_ids.gather(both["order"]),
        budgets=pl.lit(BudgetSchedule.of([None]).tags[0]),
        model_tokens=0,
    ).cast(pl.Schema(ATTEMPT_COLUMNS))
