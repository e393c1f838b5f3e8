"""What a job may not have meant. Each thing is said once, before any weights are loaded."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import polars as pl

from sweeper.config.job import LONGEST_FAST_K
from sweeper.core.problem import Tokens
from sweeper.core.spelling import is_word_character
from sweeper.core.text import format_list, format_rows
from sweeper.data.pair_frame import iter_pairs
from sweeper.data.tables import Table
from sweeper.planning.resolved_job import ResolvedJob

log = logging.getLogger(__name__)

_LEAST_PASSES = 100  # `fast` takes about 40 to try every length, and 90 to refine at any
_LOOKED_AT = 2000
_TELLING_SHARE = 0.25  # about a tenth of the words in English prose run to a second token
_LIKE_IDS = r"^\s*(\[[\d\s,;]*\d{3}[\d\s,;]*\]|\(?(\d+[\s,;]+)+\d{3,}([\s,;]+\d+)*\)?)\s*$"


def log_all(lines: Sequence[str]) -> None:
    for line in lines:
        log.warning("%s", line)


def warn_of_ignored_columns(table: Table) -> Iterator[str]:
    if table.ignored:
        yield (
            f"{table.path}: the model does not see these columns, which come back in the export: "
            f"{format_list(table.ignored)}."
        )


def warn_of_odd_rows(resolved: ResolvedJob, rows: pl.DataFrame) -> list[str]:
    """List warnings on ids given as text and on mistokenised targets, for rows that are `placed`."""
    return [
        *_warn_of_ids_as_text(resolved, rows),
        *(() if resolved.template.is_alone else _warn_of_mistokenised_targets(resolved, rows)),
    ]


def warn_of_short_prompts(resolved: ResolvedJob, rows: pl.DataFrame) -> Iterator[str]:
    longest, sizes = max(resolved.ladder.lengths), rows["y_ids"].list.len()
    if resolved.job.asks_for_texts and (count := int((sizes - 1 > longest).sum())):
        enough = min(int(sizes.to_numpy().max()) - 1, LONGEST_FAST_K)
        yield (
            f"No prompt is longer than {longest} tokens, which is too few to tell whether "
            f"{count:,} of {rows.height:,} texts compress."
            + f" Add --set max_k={enough}, or more to measure ratios below 1."
            * (enough > longest)
        )


def warn_of_idle_raise(resolved: ResolvedJob, caps: Callable[[int], pl.Series]) -> Iterator[str]:
    budget, tries = resolved.budget.limit, resolved.ladder.tries
    if tries and budget and budget > tries.budget:
        most = int(caps(tries.budget).to_numpy().max())
        if most >= budget:
            yield (
                f"This run's first {tries.count:,} tries gave its longest pair up to {most:,} model "
                f"tokens, so a budget of {budget:,} gives that pair no more."
            )


def warn_of_small_budget(resolved: ResolvedJob, fixed: pl.Series) -> Iterator[str]:
    budget, longest = resolved.budget.limit, max(resolved.ladder.lengths)
    if (
        budget
        and not resolved.counts_tries
        and (short := (passes := fixed + longest).filter(passes > budget / _LEAST_PASSES)).len()
    ):
        most = int(short.to_numpy().max())
        yield (
            f"For {len(short):,} of {len(fixed):,} pairs, the budget of {budget:,} model tokens buys "
            f"fewer than {_LEAST_PASSES} passes, and for the longest only {budget // most}. They will "
            f"hardly be searched, and some lengths never tried. Give --budget {_LEAST_PASSES * most} "
            "or more."
        )


def warn_of_generation_settings(resolved: ResolvedJob) -> Iterator[str]:
    if settings := resolved.facts.decoding.unlike_argmax:
        has = ", ".join(f"{name}={value!r:.40}" for name, (value, _) in settings.items())
        off = ", ".join(f"{name}={value!r}" for name, (_, value) in settings.items())
        yield (
            f"The model's generation settings have {has}, so its generate can disagree with the "
            f"plain argmax that is measured here. To turn them off, pass {off} to generate."
        )


def _warn_of_ids_as_text(resolved: ResolvedJob, rows: pl.DataFrame) -> Iterator[str]:
    spec = resolved.job.pairs
    for name in sorted({"x0", "y"} - {*spec.columns}) if spec.file else ():
        alike = rows.filter(~pl.col(f"{name}_is_ids"), pl.col(name).str.contains(_LIKE_IDS))
        if alike.height:
            yield (
                f"In {format_rows(alike['row'].to_list())}, {name} looks like token ids, and is "
                f"searched as text. Ids belong under {name}_ids."
            )


def _warn_of_mistokenised_targets(resolved: ResolvedJob, rows: pl.DataFrame) -> Iterator[str]:
    spec, template, chat = resolved.job.pairs, resolved.template, resolved.template.chat
    # Ids are given on purpose, but a corpus's own next word may not suit the template.
    is_ground_truth = pl.col("source").is_not_null() & (spec.targets == "ground_truth")
    rows = rows.filter(~pl.col("y_is_ids") | (is_ground_truth & (not template.ends_with_state)))
    if (reasoning := resolved.constraints.goal.reasoning) and not reasoning.then:
        return
    then_ids = reasoning.then_ids if reasoning else ()
    faults = Counter(
        _diagnose_target(
            resolved,
            resolved.constraints.frame(pair).unprompted + then_ids,
            pair.target,
            bool(chat.space_before_reply) if chat and template.starts_reply(pair.prefill) else None,
        )
        for pair in iter_pairs(rows.gather_every(1 + rows.height // _LOOKED_AT))
    )
    for fault, count in faults.items():
        if fault and (share := count / faults.total()) > _TELLING_SHARE:
            which = "The target looks" if rows.height == 1 else f"{share:.0%} of the targets look"
            yield f"{which} mistokenised: {fault}"


def _diagnose_target(
    resolved: ResolvedJob, ids: Tokens, target: Tokens, reply_has_space: bool | None
) -> str | None:
    text, said = resolved.vocabulary.decode(ids[-4:]), resolved.vocabulary.decode(target[:4])
    is_word = is_word_character(said.lstrip(" ")[:1])
    if reply_has_space is False and said.startswith(" ") and said.strip():
        return "in this chat template, replies start with no space. Take the leading space away."
    if reply_has_space and is_word and said.startswith("  "):
        return "this chat template puts a space in front of each reply. Take the target's own away."
    if reply_has_space is not None or not is_word:
        return None
    last = text[-1:]
    if last == " " and (said.startswith(" ") or resolved.vocabulary.space_that_joins(text, said)):
        return "the input ends in a space, which belongs only at the start of the target."
    ends_a_word = (
        is_word_character(last) or last in ".,:;?!)]”" or (last == '"' and text[-2:-1].isalnum())
    )
    if ends_a_word and not said.startswith(" ") and not (last + said[0]).isdigit():
        return (
            "with no leading space, a target runs into the last word of its state. "
            'For a new word, write " Paris" rather than "Paris".'
        )
    return None
