"""Format 1, whose files do not say which run wrote them, nor its attempts which pair they are of."""

import json
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from sweeper.store.budgets import tags
from sweeper.store.columns import digest
from sweeper.store.folder import Folder
from sweeper.store.found import FoundFile, list_found
from sweeper.store.manifest import FORMAT_VERSION, Manifest, new_run_id
from sweeper.store.parts import Part, list_parts


def attempt_defaults(manifest: Manifest, pair_ids: pl.Series) -> dict[str, pl.Expr]:
    return {
        "pair_id": pl.lit(pair_ids).gather(pl.col("order")),
        "budgets": pl.lit(tags([manifest["format_1"]["budget"]])[0]),
        "search_version": pl.lit(1 if manifest["kind"] == "sweep" else None),
    }


def upgraded(folder: Folder, manifest: Manifest) -> Manifest:
    """No other file changes: the manifest lists those that it adopts."""
    files = manifest["format_1"]["files"]
    adopted = {**manifest["format_1"], "files": list(_files(folder)) if files is None else files}
    return {
        **manifest,
        "format_version": FORMAT_VERSION,
        "run_id": new_run_id(),
        "format_1": adopted,
    }


def is_mixed(folder: Folder, manifest: Manifest, pairs: bytes) -> bool:
    """Whether the files contradict each other or the pairs, as those of two runs do."""
    if manifest["kind"] == "explore":
        results: dict[str, object] = {}
        tasks = (task for data in _contents(folder) for task in json.loads(data).items())
        return any(results.setdefault(key, result) != result for key, result in tasks)
    outcome = pl.struct("method", "k", "rank", "prompt_ids", "witness_k").hash()
    is_base = (pl.col("k") == 0) & pl.col("error").is_null()
    columns = ("order", "attempt", outcome.alias("outcome"), pl.when(is_base).then("model_tokens"))
    if not (
        frames := [pl.scan_parquet(data).select(columns).collect() for data in _contents(folder)]
    ):
        return False
    attempts = pl.concat(frames).unique()
    length = pl.col("x0_ids").list.len() + pl.col("y_ids").list.len() - 1
    lengths = pl.scan_parquet(pairs).select("order", length=length).unique("order").collect()
    known = attempts.join(lengths, on="order")
    if known.height < attempts.height or known["order", "attempt"].is_duplicated().any():
        return True
    if manifest["kind"] == "import":
        return False
    # The pass with no prompt cost exactly its pair's length.
    fixed = sum(len(manifest["layout"][name]) for name in ("lead", "middle", "end"))
    return bool((known["model_tokens"] != known["length"] + fixed).any())


def _files(folder: Folder) -> dict[str, str]:
    """The hash that each one's name holds."""
    files: list[Part | FoundFile] = [*list_parts(folder), *list_found(folder)]
    return {file.name: file.digest for file in files if file.run_id is None}


def _contents(folder: Folder) -> Iterator[bytes]:
    for name, expected in _files(folder).items():
        with suppress(FileNotFoundError):  # merged meanwhile
            if digest(data := folder.read(name)) == expected:
                yield data
