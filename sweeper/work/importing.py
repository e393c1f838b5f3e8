"""Makes a run folder of one of the authors' result tables."""

import threading
from pathlib import Path

import polars as pl

from sweeper.pairs.frame import digest_of, identify
from sweeper.results.published import read_published
from sweeper.search.ladders import PAPER
from sweeper.store.budgets import tags
from sweeper.store.columns import ATTEMPT_COLUMNS, IDS, digest, to_parquet
from sweeper.store.destination import Destination
from sweeper.store.manifest import check_identity


def import_table(path: Path, out: str) -> None:
    """Each row keeps its own result, even where a pair appears twice."""
    rows = read_published(path).with_row_index("row")
    pairs = identify(rows.select("row", "x0_ids", "y_ids", "x0", "y"), seed=0).with_columns(
        order=pl.col("row"), source=pl.lit(None, pl.String), setup_tokens=pl.lit(0, pl.Int64)
    )
    results = digest(rows.select("k", "prompt_ids").write_json().encode())
    theirs = set(rows["method"].drop_nulls()) <= {"base", "greedy", "gcg", "None_"}
    identity = {
        "pairs": digest_of(rows),
        "results": results,
        "strategy": "paper" if theirs else "unknown",
    }
    fields = {
        "identity": identity,
        "model": dict.fromkeys(("name", "revision", "dtype")),
        "imported_from": path.name,
        "local_paths": {"imported": str(path.resolve())},
        "lengths": PAPER.lengths,
    }
    destination = Destination(out, "import")
    if destination.manifest is not None:
        check_identity(destination.folder, destination.manifest["identity"], identity)
    with destination.writing(0, threading.Event()) as writer:
        writer.save(fields, None if destination.stored else to_parquet(pairs))
        snapshot, log = writer.open_log()
        if snapshot.frame(["order"]).is_empty():
            writer.persist(lambda: log.append(_attempts(rows, pairs["pair_id"])))


def _attempts(rows: pl.DataFrame, pair_ids: pl.Series) -> pl.DataFrame:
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
    found = rows.filter(pl.col("k") > 0).select(
        "method", "k", "prompt_ids", "loss", order="row", attempt=1, reached=True, witness_k="k"
    )
    both = pl.concat([pl.DataFrame(schema=ATTEMPT_COLUMNS), base, found], how="diagonal_relaxed")
    return both.with_columns(
        pair_id=pair_ids.gather(both["order"]), budgets=pl.lit(tags([None])[0]), model_tokens=0
    ).cast(pl.Schema(ATTEMPT_COLUMNS))
