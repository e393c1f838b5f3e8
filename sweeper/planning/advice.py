"""What a job may not have meant. Each thing is said once, before any weights are loaded."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import polars as pl

from sweeper.core.problem import Tokens
from sweeper.core.spelling import is_of_a_word
from sweeper.core.text import FORMULA
from sweeper.job.config import LONGEST_FAST_K
from sweeper.pairs.frame import pairs_in
from sweeper.pairs.tables import Table
from sweeper.planning.setting import Setting

log = logging.getLogger(__name__)

_LEAST_PASSES = 100  # `fast` takes about 40 to try every length, and 90 to refine at any
_LOOKED_AT = 2000
_TELLING_SHARE = 0.25  # about a tenth of the words in English prose run to a second token
_NAMED = 8
_LIKE_IDS = r"^\s*(\[[\d\s,;]*\d{3}[\d\s,;]*\]|\(?(\d+[\s,;]+)+\d{3,}([\s,;]+\d+)*\)?)\s*$"
_TIDIED = r" ([.,!?]|n't)| ?(') ?"  # the spaces that older tokenizers dropped when they decoded


def give(advice: Sequence[str]) -> None:
    for line in advice:
        log.warning("%s", line)


def on_table(table: Table) -> Iterator[str]:
    if table.ignored:
        yield f"{table.path}: these columns are ignored: {_listed(table.ignored)}."


def on_rows(setting: Setting, rows: pl.DataFrame) -> list[str]:
    """`rows` are as `placed` leaves them."""
    return [
        *_on_text_beside_ids(setting, rows),
        *_on_apostrophes(setting, rows),
        *_on_ids_as_text(setting, rows),
        *(() if setting.template.is_alone else _on_targets(setting, rows)),
    ]


def on_texts(setting: Setting, rows: pl.DataFrame) -> Iterator[str]:
    longest, sizes = max(setting.ladder.lengths), rows["y_ids"].list.len()
    if setting.template.is_alone and (count := int((sizes - 1 > longest).sum())):
        enough = min(int(sizes.to_numpy().max()), LONGEST_FAST_K)
        yield (
            f"No prompt is longer than {longest} tokens, which is too few to tell whether "
            f"{count:,} of {rows.height:,} texts compress."
            + f" Add --set max_k={enough}, or more to measure ratios below 1."
            * (enough > longest)
        )


def on_raised_budget(setting: Setting, caps: Callable[[int], pl.Series]) -> Iterator[str]:
    budget, tries = setting.budget, setting.ladder.tries
    if tries and budget and budget > tries.budget:
        most = int(caps(tries.budget).to_numpy().max())
        if most >= budget:
            yield (
                f"This run's first {tries.count:,} tries gave its longest pair up to {most:,} model "
                f"tokens, so a budget of {budget:,} gives that pair no more."
            )


def on_budget(setting: Setting, fixed: pl.Series) -> Iterator[str]:
    budget, longest = setting.budget, max(setting.ladder.lengths)
    if (
        budget
        and not setting.counts_tries
        and (short := (passes := fixed + longest).filter(passes > budget / _LEAST_PASSES)).len()
    ):
        most = int(short.to_numpy().max())
        yield (
            f"For {len(short):,} of {len(fixed):,} pairs, the budget of {budget:,} model tokens buys "
            f"fewer than {_LEAST_PASSES} passes, and for the longest only {budget // most}. They will "
            f"hardly be searched, and some lengths never tried. Give --budget {_LEAST_PASSES * most} "
            "or more."
        )


def on_model(setting: Setting) -> Iterator[str]:
    chat, options = setting.template.chat, setting.job.prompt.chat_options
    if unused := [name for name in options if chat and name not in chat.source]:
        yield f"prompt.chat_options: the chat template makes no use of {_listed(unused)}."
    if settings := setting.facts.decoding.unlike_argmax:
        has = ", ".join(f"{name}={value!r:.40}" for name, (value, _) in settings.items())
        off = ", ".join(f"{name}={value!r}" for name, (_, value) in settings.items())
        yield (
            f"The model's generation settings have {has}, so its generate can disagree with the "
            f"plain argmax that is measured here. To turn them off, pass {off} to generate."
        )


def _on_text_beside_ids(setting: Setting, rows: pl.DataFrame) -> Iterator[str]:
    vocabulary, edited = setting.vocabulary, set()
    for name, encode in (("x0", vocabulary.encode_states), ("y", vocabulary.encode_continuations)):
        is_placed = pl.col("x0_is_placed") & (name == "x0")
        both = rows.filter(f"{name}_is_ids", pl.col(name) != "", ~is_placed)
        if both.is_empty():
            continue
        decoded = vocabulary.decode_column(both[f"{name}_ids"])
        text, decoded = (own.str.replace_all(_TIDIED, "${1}${2}") for own in (both[name], decoded))
        both = both.filter(text != decoded, text != "'" + decoded)
        given = both["row", f"{name}_ids"].iter_rows()
        encoded = zip(given, encode(both[name].to_list()), strict=True)
        edited |= {row + 1 for (row, ids), own in encoded if tuple(ids) != own}
    if edited:
        yield (
            f"The text and the ids disagree in {_rows(sorted(edited))}, and the ids are used. "
            "If the text was edited, empty those rows' ids or drop the id columns."
        )


def _on_apostrophes(setting: Setting, rows: pl.DataFrame) -> Iterator[str]:
    guarded = (
        ~pl.col(f"{name}_is_ids") & pl.col(name).str.contains(f"^'{FORMULA}")
        for name in ("x0", "y")
    )
    found = rows.filter(pl.any_horizontal(guarded))["row"] + 1
    if found.len() and ".csv" in (setting.job.pairs.file or "").lower():
        yield (
            f"In {_rows(found.to_list())}, text starts with an apostrophe such as a CSV export puts "
            "in front of = + - or @. It is kept as part of the text. If it is not meant, remove it, "
            "or keep the export's id columns."
        )


def _on_ids_as_text(setting: Setting, rows: pl.DataFrame) -> Iterator[str]:
    spec = setting.job.pairs
    for name in sorted({"x0", "y"} - {*spec.columns}) if spec.file else ():
        found = (
            rows.filter(~pl.col(f"{name}_is_ids"), pl.col(name).str.contains(_LIKE_IDS))["row"] + 1
        )
        if found.len():
            yield (
                f"In {_rows(found.to_list())}, {name} looks like token ids, and is searched as text. "
                f"Ids belong under {name}_ids."
            )


def _on_targets(setting: Setting, rows: pl.DataFrame) -> Iterator[str]:
    spec, chat = setting.job.pairs, setting.template.chat
    # Ids are given on purpose, but a corpus's own next word may not suit the template.
    is_ground_truth = pl.col("source").is_not_null() & (spec.targets == "ground_truth")
    rows = rows.filter(
        ~pl.col("y_is_ids")
        | (is_ground_truth & bool(spec.y or not setting.template.ends_with_state))
    )
    reply_has_space = chat.replies_start_with_a_space if chat else None
    faults = Counter(
        _fault(setting, setting.rules.frame(pair).unprompted, pair.target, reply_has_space)
        for pair in pairs_in(rows.gather_every(1 + rows.height // _LOOKED_AT))
    )
    for fault, count in faults.items():
        if fault and (share := count / faults.total()) > _TELLING_SHARE:
            which = "The target looks" if rows.height == 1 else f"{share:.0%} of the targets look"
            yield f"{which} mistokenised: {fault}"


def _fault(
    setting: Setting, ids: Tokens, target: Tokens, reply_has_space: bool | None
) -> str | None:
    text, said = setting.vocabulary.decode(ids[-4:]), setting.vocabulary.decode(target[:4])
    is_word = is_of_a_word(said.lstrip(" ")[:1])
    if reply_has_space is False and said.startswith(" ") and said.strip():
        return "in this chat template, replies start with no space. Take the leading space away."
    if reply_has_space and is_word and not said.startswith(" ") and not text.endswith(" "):
        return "in this chat template, replies start with a space. Put one in front."
    if reply_has_space is not None or not is_word:
        return None
    last = text[-1:]
    if last == " " and (said.startswith(" ") or setting.vocabulary.space_that_joins(text, said)):
        return "the input ends in a space, which belongs only at the start of the target."
    ends_a_word = (
        is_of_a_word(last) or last in ".,:;?!)]”" or (last == '"' and text[-2:-1].isalnum())
    )
    if ends_a_word and not said.startswith(" ") and not (last + said[0]).isdigit():
        return (
            "with no leading space, a target runs into the last word of its state. "
            'For a new word, write " Paris" rather than "Paris".'
        )
    return None


def _rows(numbers: Sequence[int]) -> str:
    return f"row{'s' * (len(numbers) > 1)} {_listed(numbers)}"


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(map(str, items[:_NAMED])) + more
