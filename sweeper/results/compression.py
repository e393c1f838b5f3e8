"""How well a model knows texts by heart: each text's tokens over those of its shortest prompt."""

import polars as pl

from sweeper.config.record import asks_for_texts, read_job
from sweeper.results.run import RunResults
from sweeper.store.columns import digest
from sweeper.store.folder import open_folder
from sweeper.store.reader import read_manifest

_FAILED, _TOO_SHORT, _SKIPPED, _NO_BUDGET = CANNOT_TELL = (
    "the search failed",
    "max_k is too small",
    "the ladder has no rung one token shorter than the text",
    "the budget ran out",
)


def measures_compression(run: RunResults) -> bool:
    """Tell whether the run's rows have compression ratios."""
    # Where a row lists several texts, there is no one length to divide.
    return (
        asks_for_texts(run.stored.manifest)
        and not run.stored.pairs("y_any_ids")["y_any_ids"].count()
    )


def choose_control_lengths(run: RunResults) -> list[int]:
    """Choose the controls' lengths, evenly spread over those of the run's texts."""
    if not run.stored.manifest.is_sweep or not measures_compression(run):
        return []
    lengths = run.stored.pairs("y_ids")["y_ids"].list.len().sort()
    count = min(read_job(run.stored.manifest).controls, len(lengths))
    return [lengths[(2 * place + 1) * len(lengths) // (2 * count)] for place in range(count)]


def locate_controls(run: RunResults) -> str:
    """Return the folder of the run's controls."""
    # More texts or budget call for other controls.
    name = digest(f"{choose_control_lengths(run)}{run.stored.manifest.budgets}".encode())
    return f"{run.location}/controls/{name}"


def read_controls(run: RunResults) -> pl.DataFrame | None:
    """Read the finished controls, if they have been started."""
    if read_manifest(open_folder(location := locate_controls(run))) is None:
        return None
    return judge_texts(RunResults(location)).filter(pl.col("status") != "failed")


def judge_texts(run: RunResults) -> pl.DataFrame:
    """Return the curve's rows, with whether each text `compresses`, and its `ratio`.

    A text of T tokens does not compress only if prompts of T - 1 tokens were tried and missed.
    Otherwise `compresses` is null, and `cannot_tell` says why. A ratio is a lower bound: with no
    prompt it is 0 for a text that does not compress, and null where the run cannot tell.
    """
    rows = run.results().filter("in_curve")
    rows = rows.with_columns(tokens=pl.col("y_ids").list.len().cast(pl.Int32))
    shorter, lengths = pl.col("tokens") - 1, run.stored.manifest.lengths
    is_miss = ~pl.col("reached") & (pl.col("model_tokens") > 0) & pl.col("margin").is_finite()
    parts = run.stream_curve_attempts("pair_id", "k", "reached", "model_tokens", "margin")
    misses = pl.concat(part.filter(is_miss).select("pair_id", "k") for part in parts)
    # `fast` skips lengths on purpose, and takes a miss for one at every shorter length too.
    skips = run.stored.manifest.skips_lengths
    decisive = misses.join(rows["pair_id", "tokens"], on="pair_id").filter(
        pl.col("k") >= shorter if skips else pl.col("k") == shorter
    )
    is_failed = pl.col("status") == "failed"
    was_tried = pl.col("pair_id").is_in(decisive["pair_id"].implode()) | (shorter == 0)
    compresses = pl.when(pl.col("compression") > 1).then(True).when(was_tried & ~is_failed)
    reason = (
        pl.when(is_failed)
        .then(pl.lit(_FAILED))
        .when(shorter > max(lengths))
        .then(pl.lit(_TOO_SHORT))
        .when(~shorter.is_in(lengths))
        .then(pl.lit(_SKIPPED))
        .otherwise(pl.lit(_NO_BUDGET))
    )
    is_open = pl.col("compresses").is_null()
    return rows.with_columns(compresses=compresses.then(False)).with_columns(
        cannot_tell=pl.when(is_open).then(reason),
        ratio=pl.coalesce("compression", pl.when(~is_open).then(0.0)),
    )
