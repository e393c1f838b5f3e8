"""Makes a run folder of one of the authors' result tables."""

import threading
from pathlib import Path

import polars as pl

from sweeper.pairs.frame import digest_of, identify
from sweeper.results.published import read_published
from sweeper.search.ladders import PAPER
from sweeper.store.manifest import check_kind, check_same_job, create_run
from sweeper.store.parts import IDS, SCHEMA, digest
from sweeper.store.writer import inspect_folder, writing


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
        **dict.fromkeys(("job", "tokenizer", "layout", "budget")),
        "kind": "import",
        "identity": identity,
        "model": dict.fromkeys(("name", "revision", "dtype")),
        "imported_from": path.name,
        "lengths": PAPER.lengths,
    }
    folder, stored = inspect_folder(out)
    if stored is not None:
        check_kind(folder, stored, "import")
        check_same_job(folder, stored, identity)
    with writing(folder, stored, 0, threading.Event()) as writer:
        if stored is None:
            writer.persist(lambda: create_run(folder, pairs, fields))
        snapshot, log = writer.open_log()
        if snapshot.frame(["order"]).is_empty():
            writer.persist(lambda: log.append(_attempts(rows)))


def _attempts(rows: pl.DataFrame) -> pl.DataFrame:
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
    both = pl.concat([pl.DataFrame(schema=SCHEMA), base, found], how="diagonal_relaxed")
    return both.with_columns(model_tokens=0).cast(pl.Schema(SCHEMA))
