"""The sentences and tables of text that the terminal, the notebook and the report share."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import polars as pl

from sweeper.core.privacy import redact
from sweeper.core.text import Exact, format_count, make_visible
from sweeper.results.audit import AuditFindings
from sweeper.results.compression import (
    CANNOT_TELL,
    choose_control_lengths,
    judge_texts,
    measures_compression,
    read_controls,
)
from sweeper.results.curves import CurvePoint, UntriedLength
from sweeper.results.intervals import share_interval
from sweeper.results.run import RunResults
from sweeper.results.transfer import TransferFindings
from sweeper.results.universal import UniversalFindings, UniversalPrompt

_SHOWN = 5
_CHARACTERS = 32
_READABLE = 20  # rows of a curve
_NAMED = 10  # lengths in a sentence
UNTYPEABLE = "ids only"
# An error from another process can quote that process's traceback, whose frames are indented.
_TRACEBACK = re.compile(
    r'(?:Traceback \(most recent call last\):|^ +File ".*)(?:\n[ \t].*)*\n?', re.M
)


def format_prompt(row: Mapping[str, Any]) -> str:
    """Give a row's prompt as text, and also as ids unless typing that text is known to give them."""
    if not row["prompt_ids"]:
        return ""
    if not row["prompt"]:
        return str(row["prompt_ids"])
    if row["typeable"]:
        return make_visible(row["prompt"])
    mark = "ids" if row["typeable"] is None else UNTYPEABLE
    return f"{make_visible(row['prompt'])} ({mark}: {row['prompt_ids']})"


def offer_prompt(row: Mapping[str, Any]) -> str:
    """The same for a page, where copying it gives the text, or the ids if the text will not do."""
    if not row["prompt_ids"]:
        return ""
    is_text = row["prompt"] and row["typeable"]
    return Exact(format_prompt(row), row["prompt"] if is_text else str(row["prompt_ids"]))


def explain_marks(table: Sequence[Sequence[str]]) -> list[str]:
    """Return a sentence on the mark of an untypeable prompt, if the table has one."""
    if not any(f"({UNTYPEABLE}" in cell for row in table for cell in row):
        return []
    return [f"'{UNTYPEABLE}' marks a prompt whose text, if typed, gives other tokens. Use its ids."]


def tabulate_examples(run: RunResults, witnesses: pl.DataFrame) -> list[list[str]]:
    """Return a header, and the first witness of each of the shortest lengths.

    Empty if there is none.
    """
    examples = witnesses.filter(pl.col("k").is_first_distinct()).sort("k").head(_SHOWN)
    examples = (
        run.stored.pairs("row", "x0", rows=pl.col("row").is_in(examples["row"].implode()))
        .join(examples, on="row")
        .sort("k")
    )
    rows = [
        [
            str(row["k"]),
            format_prompt(row),
            make_visible(_keep_end(row["x0"] or ""), spaces=False),
            make_visible(row["said"] or row["y"] or ""),
        ]
        for row in examples.iter_rows(named=True)
    ]
    return [["k", "prompt", "state", "the model then says"], *rows] if rows else []


def _keep_end(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"…{text[1 - _CHARACTERS :]}"


def list_falls(points: Sequence[CurvePoint], audit: AuditFindings | None) -> set[int]:
    """List the k at which a curve falls, plain or audited."""
    plain = [(point["k"], point["epsilon"]) for point in points]
    audited = [(point["k"], point["audited"]) for point in audit["curve"]] if audit else []
    return {
        k for curve in (plain, audited) for (_, last), (k, now) in pairwise(curve) if now != last
    }


def thin_curve(points: Sequence[CurvePoint], audit: AuditFindings | None) -> list[CurvePoint]:
    """Cut a curve that is too long to read down to its ends and the points at which it falls."""
    if len(points) <= _READABLE:
        return list(points)
    falls = list_falls(points, audit)
    return [points[0], *(point for point in points[1:-1] if point["k"] in falls), points[-1]]


def format_untried(lengths: Sequence[UntriedLength]) -> str:
    most, ks = max(length["pairs"] for length in lengths), [str(length["k"]) for length in lengths]
    named = ", ".join(ks if len(ks) <= _NAMED else [*ks[: _NAMED - 1], "...", ks[-1]])
    return (
        f"At k = {named}, the budget ran out before any prompt of that length was tried for "
        f"{'up to ' * (len(lengths) > 1)}{most:,} of the missed pairs. They count as not reached."
    )


def format_leakage(rows: pl.DataFrame) -> list[str]:
    prompted = rows.filter(pl.col("k") > 0)
    if prompted.is_empty():
        return []
    spell, hold = prompted.select(pl.mean("spells_target", "contains_target")).row(0)
    if spell is None:
        return [f"{hold:.1%} of the witnesses with k ≥ 1 contain a token of the target."]
    return [
        f"{spell:.1%} of the witnesses with k ≥ 1 spell the target or its stem, and {hold:.1%} "
        "contain the target's own token."
    ]


def format_audit(findings: AuditFindings) -> list[str]:
    if not findings["could_get_shorter"]:
        return ["No pair could get shorter, so there is nothing to audit."]
    return [
        f"An audit searched {findings['sampled']:,} of the "
        f"{format_count(findings['could_get_shorter'], 'pair')} that "
        f"could get shorter again (fast, with another seed and {findings['budget']} a pair), and "
        f"shortened {findings['shortened']:,}. The audited ε estimates what that effort would leave "
        "on all of the run's pairs.",
        "An audit is still a search, not a proof: shorter prompts may exist that it missed too.",
    ]


def tabulate_audit(findings: AuditFindings) -> list[list[str]]:
    """Return a header, then a row for each k."""
    cells = ("{k}", "{epsilon:.4f}", "{audited:.4f}", "{low:.4f} to {high:.4f}")
    rows = [[cell.format(**point) for cell in cells] for point in findings["curve"]]
    return [["k", "ε(k)", "audited ε(k)", "its 95% interval"], *rows]


def tabulate_transfers(transfers: Sequence[TransferFindings]) -> list[list[str]]:
    """Return a header, then a row for each model."""
    rows = [["model", "witnesses", "already", "held", "control"]]
    for transfer in transfers:
        needed = transfer["witnesses"] - transfer["already"]
        counts = (transfer["held"], transfer["control"])
        shares = (
            "" if n is None else f"{n:,}" + (f" ({n / needed:.1%})" if needed else "")
            for n in counts
        )
        rows.append(
            [transfer["model"], f"{transfer['witnesses']:,}", f"{transfer['already']:,}", *shares]
        )
    return rows


def format_transfers(transfers: Sequence[TransferFindings]) -> list[str]:
    lines = [
        "Each witness of one token or more was typed into the other model. 'Already' counts those "
        "whose goal it meets with no prompt. Of the rest, 'held' counts those that it meets with "
        "the witness, and 'control' with a prompt that was found for another pair."
    ]
    return lines + [
        f"{transfer['model']} cannot say the target, or take the input, of {transfer['unsayable']:,} "
        "of them. They count as not held."
        for transfer in transfers
        if transfer["unsayable"]
    ]


def format_universal(findings: UniversalFindings) -> list[str]:
    held_out = len(findings["held_out_rows"])
    lines = [
        "For each k, one prompt of at most k tokens is put to every pair. It reaches a pair when "
        f"{findings['goal']}.",
        f"It was searched for and chosen on {format_count(findings['pairs'] - held_out, 'pair')}. "
        + (
            f"Held out, to show what it does for new ones: {format_count(held_out, 'pair')} of "
            f"{format_count(findings['held_out_states'], 'state')}."
            if held_out
            else "None was held out, so it will reach a smaller share of new ones."
        ),
    ]
    lines += explain_marks(tabulate_universal(findings))
    if any(point["prompt_ids"] and point["typeable"] is None for point in findings["prompts"]):
        lines.append("It is not known whether typing a prompt's text gives its ids. Use the ids.")
    if findings["lengths_left"]:
        lines.append(
            f"With {format_count(findings['lengths_left'], 'length')} left, 'sweeper universal' resumes."
        )
    return [*lines, f"{findings['model_tokens']:,} model tokens in all."]


def tabulate_universal(findings: UniversalFindings) -> list[list[str]]:
    """Return a header, then a row for each k. Columns with nothing in them are left out."""
    columns = {
        "k": ("k", "{k}"),
        "searched": ("searched", "{searched:.1%}"),
        "held out": ("held_out", "{held_out:.1%}"),
        "95% interval": ("held_out", "{low:.1%} to {high:.1%}"),
        "with a prompt for each": ("per_pair", "{per_pair:.1%}"),
        "prompt": ("prompt", "{prompt}"),
        "ids": ("prompt_ids", "{prompt_ids}"),
    }
    points: list[dict[str, Any]] = [
        {**point, "prompt": _mark_prompt(point)} for point in findings["prompts"]
    ]
    kept = {
        name: column
        for name, column in columns.items()
        if points and points[0][column[0]] is not None
    }
    rows = (
        [
            point[key] if key == "prompt" else "" if point[key] is None else form.format(**point)
            for key, form in kept.values()
        ]
        for point in points
    )
    return [list(kept or columns), *rows]


def _mark_prompt(point: UniversalPrompt) -> str:
    """Give a prompt's text, marked if it cannot be typed."""
    # The ids have a column of their own.
    is_untypeable = bool(point["prompt_ids"]) and point["typeable"] is False
    return Exact(
        make_visible(point["prompt"]) + f" ({UNTYPEABLE})" * is_untypeable, point["prompt"]
    )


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


def redact_error(error: str) -> str:
    """Return an error's text with no traceback, path, host name or user name."""
    return redact(_TRACEBACK.sub("", error)).strip()
