"""What is said of the texts that compress, and of their controls."""

import polars as pl

from sweeper.core.text import format_count
from sweeper.results.compression import (
    CANNOT_TELL,
    choose_control_lengths,
    judge_texts,
    measures_compression,
    read_controls,
)
from sweeper.results.intervals import share_interval
from sweeper.results.run import RunResults


def format_compression(run: RunResults) -> list[str]:
    """Say how many texts and controls compress, and their mean ratios."""
    if not measures_compression(run) or (texts := judge_texts(run)).is_empty():
        return []
    lines = [_format_verdicts(texts, "texts"), _format_share(texts), *_format_mean(texts, "texts")]
    if wanted := len(choose_control_lengths(run)):
        controls = read_controls(run)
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
        counts = ((reason, (texts["cannot_tell"] == reason).sum()) for reason in CANNOT_TELL)
        reasons = "; ".join(f"for {count:,}, {reason}" for reason, count in counts if count)
        if undecided == texts.height:
            return f"The run cannot tell whether any of its {noun} compress: {reasons}."
        rest = f" For the other {undecided:,} the run cannot tell: {reasons}."
    else:
        rest = ""
    if texts.height == 1:
        verdict = "compresses" if verdicts[0] else "does not compress at this budget"
        return f"The one {noun.replace('s', '', 1)} {verdict}."
    return (
        f"{verdicts.sum():,} of {texts.height:,} {noun} compress, having a prompt shorter than "
        f"themselves, and {(misses := (~verdicts).sum()):,} do{'es' * (misses == 1)} not at this "
        f"budget.{rest}"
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
        scope = f"only the {format_count(decided.height, noun[:-1])} for which the run can tell"
        of_all = (
            f" Over all {texts.height:,}, it is at least {texts['ratio'].sum() / texts.height:.2f}."
        )
    return [
        f"Over {scope}, the mean compression ratio is {decided['ratio'].to_numpy().mean():.2f}. Each "
        f"ratio is a lower bound, and is 0 where no prompt was found." + of_all
    ]
