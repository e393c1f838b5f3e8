"""How well a model knows texts by heart: each text's tokens over those of its shortest prompt."""

import polars as pl

from sweeper.job.record import asks_for_texts, read_job
from sweeper.results.attempts import attempts_under
from sweeper.results.intervals import share_interval
from sweeper.results.run import Run
from sweeper.store.columns import digest
from sweeper.store.folder import open_folder
from sweeper.store.reader import read_manifest

_FAILED, _TOO_SHORT, _SKIPPED, _NO_BUDGET = _REASONS = (
    "the search failed",
    "max_k is too small",
    "the ladder has no rung one token shorter than the text",
    "the budget ran out",
)


def measures_compression(run: Run) -> bool:
    """Where a row lists several texts, there is no one length to divide."""
    return asks_for_texts(run.stored.manifest) and not run.pairs()["y_any_ids"].count()


def control_lengths(run: Run) -> list[int]:
    """Evenly spread over those of the run's texts."""
    if not run.stored.manifest.is_sweep or not measures_compression(run):
        return []
    lengths = run.pairs()["y_ids"].list.len().sort()
    count = min(read_job(run.stored.manifest).controls, len(lengths))
    return [lengths[(2 * place + 1) * len(lengths) // (2 * count)] for place in range(count)]


def controls_location(run: Run) -> str:
    """More texts or budget call for other controls."""
    name = digest(f"{control_lengths(run)}{run.stored.manifest.budgets}".encode())
    return f"{run.location}/controls/{name}"


def control_rows(run: Run) -> pl.DataFrame | None:
    """The finished controls, if they have been started."""
    if read_manifest(open_folder(location := controls_location(run))) is None:
        return None
    return judge_texts(Run(location)).filter(pl.col("status") != "failed")


def judge_texts(run: Run) -> pl.DataFrame:
    """The curve's rows, with whether each text `compresses`, and its `ratio`.

    A text of T tokens does not compress only if prompts of T - 1 tokens were tried and missed.
    Otherwise `compresses` is null, and `cannot_tell` says why. A ratio is a lower bound: with no
    prompt it is 0 for a text that does not compress, and null where the run cannot tell.
    """
    rows = run.results().filter("in_curve")
    rows = rows.with_columns(tokens=pl.col("y_ids").list.len().cast(pl.Int32))
    shorter, lengths = pl.col("tokens") - 1, run.stored.manifest.lengths
    misses = attempts_under(run, run.status()["curve_budgets"]).filter(
        ~pl.col("reached"), pl.col("model_tokens") > 0, pl.col("margin").is_finite()
    )
    # `fast` skips lengths on purpose, and takes a miss for one at every shorter length too.
    skips = run.stored.manifest.skips_lengths
    telling = misses.join(rows["pair_id", "tokens"], on="pair_id").filter(
        pl.col("k") >= shorter if skips else pl.col("k") == shorter
    )
    is_failed = pl.col("status") == "failed"
    was_tried = pl.col("pair_id").is_in(telling["pair_id"].implode()) | (shorter == 0)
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


def compression_in_words(run: Run) -> list[str]:
    """How many texts and controls compress, and their mean ratios."""
    if not measures_compression(run) or (texts := judge_texts(run)).is_empty():
        return []
    lines = [_format_verdicts(texts, "texts"), _format_share(texts), *_format_mean(texts, "texts")]
    if wanted := len(control_lengths(run)):
        controls = control_rows(run)
        if controls is not None and controls.height:
            sentences = [
                _format_verdicts(controls, "controls of random tokens"),
                *_format_mean(controls, "controls"),
                f"They cost {controls['model_tokens'].sum():,} model tokens, on top of the run's.",
            ]
            lines.append(" ".join(sentences))
        if left := wanted - (0 if controls is None else controls.height):
            lines.append(
                f"{left} of {wanted} controls are not finished; 'sweeper run' resumes them."
            )
    return lines


def _format_verdicts(texts: pl.DataFrame, noun: str) -> str:
    verdicts = texts["compresses"]
    if undecided := verdicts.null_count():
        counts = ((reason, (texts["cannot_tell"] == reason).sum()) for reason in _REASONS)
        reasons = "; ".join(f"for {count:,}, {reason}" for reason, count in counts if count)
        if undecided == texts.height:
            return (
                f"The run cannot tell whether any of the {undecided:,} {noun} compress: {reasons}."
            )
        rest = f" For the other {undecided:,} the run cannot tell: {reasons}."
    else:
        rest = ""
    return (
        f"{verdicts.sum():,} of {texts.height:,} {noun} compress, having a prompt shorter than "
        f"themselves, and {(~verdicts).sum():,} do not at this budget.{rest}"
    )


def _format_share(texts: pl.DataFrame) -> str:
    verdict = pl.col("compresses")
    by_text = texts.group_by("state_id").agg(
        least=verdict.sum(), most=verdict.fill_null(True).sum(), rows=pl.len()
    )
    least, low, _ = share_interval(by_text["least"], by_text["rows"])
    most, _, high = share_interval(by_text["most"], by_text["rows"])
    share = f"{least:.1%}" if least == most else f"between {least:.1%} and {most:.1%}"
    return f"The share that compress is {share} (95% interval {low:.1%} to {high:.1%})."


def _format_mean(texts: pl.DataFrame, noun: str) -> list[str]:
    decided = texts.drop_nulls("compresses")
    if decided.is_empty():
        return []
    scope, of_all = f"the {noun}", ""
    if decided.height < texts.height:
        scope = f"only the {decided.height:,} {noun} for which the run can tell"
        of_all = (
            f" Over all {texts.height:,}, it is at least {texts['ratio'].sum() / texts.height:.2f}."
        )
    return [
        f"Over {scope}, the mean compression ratio is {decided['ratio'].to_numpy().mean():.2f}. Each "
        f"ratio is a lower bound, and the {decided['k'].null_count():,} with no prompt found count as 0."
        + of_all
    ]
