"""Reads pairs from a table: a row's ids where it has them, or else its text."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from sweeper.config.job import Pairs
from sweeper.core.errors import InputError
from sweeper.data.alternatives import ANY_COLUMNS, parse_alternatives
from sweeper.data.choices import CHOICE_COLUMNS, EXAM_COLUMNS, parse_choices
from sweeper.data.conversations import CHAT_COLUMNS, SHAREGPT, parse_conversations, parse_sharegpt
from sweeper.data.counterfact import REWRITE, parse_rewrites
from sweeper.data.header import CELLS, WHOLE_PAIRS
from sweeper.data.own_columns import is_ours
from sweeper.data.tables import Table, read_table
from sweeper.store.columns import IDS, OWN

if TYPE_CHECKING:
    from sweeper.model.template import Template
    from sweeper.model.vocabulary import Vocabulary

COLUMNS = {
    **{name: name for name in ("x0", "y", "x0_ids", "y_ids")},
    **{"question": "x0", "answer": "y", "question_ids": "x0_ids", "answer_ids": "y_ids"},
}
_TEXT_COLUMNS = {"y": "y", "y_ids": "y_ids", "text": "y", "answer": "y", "answer_ids": "y_ids"}
_SIDES = {"x0": "the state x0", "y": "the target y", "choices": "choices_ids"}
_NO_STATE = pl.DataFrame({"x0_ids": pl.Series([[]], dtype=IDS), "x0": "", "x0_is_ids": True})
_NUMBER = r"-?[0-9]{1,9}(?:\.0)?"
_NUMBERS = rf"(?:{_NUMBER}(?:(?:\s*[,;]\s*|\s+){_NUMBER})*\s*,?)?"
_ID_LIST = rf"^(?:\[\s*{_NUMBERS}\s*\]|\(\s*{_NUMBERS}\s*\)|{_NUMBERS})$"
_THOUSANDS = r"^([0-9]{1,3}[,\s][0-9]{3}|[0-9]+,0)$"  # as in 4,339 or 4 339 or 4339,0


def read_pairs_file(
    spec: Pairs,
    template: "Template",
    records: Sequence[Any] | None = None,
    is_judged: bool = False,
    keeps_all: bool = False,
) -> tuple[pl.DataFrame, Table]:
    """Return the rows, ready to be put in a template, and the table, which can locate a row.

    A target that is given as text has null ids, since they depend on the input before it. A row
    that `is_judged` needs none. It keeps all its `CELLS`, as any does with `keeps_all`.
    """
    vocabulary = template.vocabulary
    names = _TEXT_COLUMNS if template.is_alone else COLUMNS
    others = (*CHAT_COLUMNS, *ANY_COLUMNS, *CHOICE_COLUMNS, "prefill")
    table = read_table(
        Path(spec.dataset.path if spec.dataset else str(spec.file)).expanduser(),
        names | {name: name for name in (*others, *WHOLE_PAIRS)},
        spec.columns,
        spec.encoding,
        texts_only=template.is_alone or is_judged or bool(spec.y),
        records=records,
        extra=("source", "x0_ids") if template.is_alone else ("source", *EXAM_COLUMNS),
        keeps_cells="all" if is_judged or keeps_all else "unread",
    )
    table = _parse_published_forms(_add_texts(table, "prefill", CELLS), spec, template, is_judged)
    is_sampled = _find_sampled_rows(table, template)
    if is_sampled.any():
        table = replace(table, own=table.own.drop("source", strict=False))
    unread = [] if is_judged else _list_unread(table, template, is_sampled.any())
    table = parse_conversations(replace(table, ignored=unread), template)
    table = parse_alternatives(table, vocabulary)
    if template.is_alone:
        states = _NO_STATE.select(pl.all().gather([0] * table.frame.height))
    else:
        states = _encode_states(table, _read_side(table, "x0", vocabulary), template)
    if is_judged:
        table = _add_texts(table, "y")
    targets = _read_side(table, "y", vocabulary, may_be_empty=is_judged)
    _refuse_unknown_ids(
        table, "choices", table.frame["choices_ids"].list.eval(pl.element().explode()), vocabulary
    )
    rest = table.frame.select(
        "messages", *others[len(CHAT_COLUMNS) :], CELLS, is_sampled=is_sampled
    )
    own = [column.alias(OWN + column.name) for column in table.own]
    return pl.concat([states, targets, rest], how="horizontal").hstack(own), table


def _parse_published_forms(
    table: Table, spec: Pairs, template: "Template", is_judged: bool
) -> Table:
    """Give the rows of exams, ShareGPT and CounterFact our own columns."""
    targets = spec.targets
    if spec.y:
        if given := [name for name in ("y", "y_ids", *ANY_COLUMNS) if name in table.frame]:
            raise InputError(
                f"pairs.y gives the target, and so does the column {given[0]} of {table.path}."
            )
        table = replace(table, frame=table.frame.with_columns(y=pl.lit(spec.y)))
    if SHAREGPT in table.frame:
        table = parse_sharegpt(table)
    if REWRITE in table.frame:
        table = parse_rewrites(table, targets == "right", template.delimit_word(None))
        targets = "ground_truth"
    if targets == "wrong" and is_ours(table.ignored):  # its targets are the wrong choices already
        targets = "right"
    return parse_choices(table, targets, template.delimit_word, is_judged)


def _add_texts(table: Table, *names: str) -> Table:
    """See that the table has these columns as text, with null for none."""
    frame = table.frame
    for name in names:
        if name in frame and frame[name].dtype not in (pl.String, pl.Null):
            raise InputError(f"{table.path}: the column {name} should be text.")
        text = pl.col(name) if name in frame else pl.lit(None).alias(name)
        frame = frame.with_columns(text.cast(pl.String).replace("", None))
    return replace(table, frame=frame)


def _find_sampled_rows(table: Table, template: "Template") -> pl.Series:
    """Mark the rows that we sampled and wrote out, which go into a template as they did then."""
    frame = table.frame
    if template.is_alone or frame.schema.get("source") != pl.String or "x0_ids" not in frame:
        return pl.repeat(False, frame.height, eager=True)
    return frame["source"].str.contains(r":\d+:\d+$").fill_null(False)


def _list_unread(table: Table, template: "Template", uses_source: bool) -> list[str]:
    """List the columns to warn of, as one may be misspelt. A file that we wrote has had its warning."""
    if not is_ours(table.ignored):
        return [name for name in table.ignored if not (name == "source" and uses_source)]
    has_states = template.is_alone and (parse_ids(table, "x0_ids").list.len() != 0).any()
    return [name for name in table.ignored if has_states and name in ("x0", "x0_ids")]


def refuse_first(table: Table, wrong: pl.Series, problem: Callable[[int], str]) -> None:
    """Raise an error for the first row that is `wrong`, if there is one."""
    if len(rows := wrong.fill_null(False).arg_true()):
        raise table.error(rows[0], problem(rows[0]))


def parse_ids(table: Table, name: str) -> pl.Series:
    """Parse a column of id lists, null where a cell is empty. Text is never evaluated."""
    if name not in table.frame.columns:
        return pl.repeat(None, table.frame.height, dtype=IDS, eager=True)
    column = table.frame[name]
    if isinstance(column.dtype, pl.List | pl.Array):
        column = pl.concat(map(_format_lists, _iter_chunks(column)))
    elif column.dtype.is_nested():
        raise InputError(f"{table.path}: the column {name} should hold lists of token ids.")
    text = column.cast(pl.String).str.strip_chars().replace("", None)
    refuse_first(
        table,
        ~text.str.contains(_ID_LIST),
        lambda row: f"{name} should be token ids such as [12, 345], not {text[row][:40]!r}",
    )
    refuse_first(
        table,
        text.str.contains(_THOUSANDS),
        lambda row: f"{name} {text[row]!r} may be one id or two; write it in brackets",
    )
    whole = text.str.replace_all(".0", "", literal=True)
    return pl.concat(chunk.str.extract_all("-?[0-9]+").cast(IDS) for chunk in _iter_chunks(whole))


def _format_lists(lists: pl.Series) -> pl.Series:
    items = lists.cast(pl.List(pl.String)).list.eval(pl.element().fill_null("null"))
    return "[" + items.list.join(", ") + "]"


def _iter_chunks(column: pl.Series) -> Iterator[pl.Series]:
    """Slice a column, since all of a large table's ids as separate texts would fill the memory."""
    return (column.slice(start, 20_000) for start in range(0, len(column), 20_000))


def _read_side(
    table: Table, name: str, vocabulary: "Vocabulary", may_be_empty: bool = False
) -> pl.DataFrame:
    """Read and check the states ("x0") or the targets ("y"). A row with only text has null ids."""
    frame = table.frame
    if name not in frame and f"{name}_ids" not in frame:
        raise InputError(f"{table.path} has neither a column {name} nor {name}_ids.")
    ids = parse_ids(table, f"{name}_ids")
    is_ids = ids.is_not_null()
    texts = pl.repeat(None, frame.height, dtype=pl.String, eager=True)
    if name in frame:
        dtype = frame[name].dtype
        if ids.has_nulls() and (dtype.is_numeric() or dtype.is_nested()):
            raise InputError(
                f"{table.path}: the column {name} should be text; ids go in {name}_ids."
            )
        if not dtype.is_nested():
            texts = frame[name].cast(pl.String)
        if name not in table.renamed and not is_ids.any():
            _refuse_ids_as_text(table, name, texts.fill_null(""))
    is_empty = (ids.list.len() == 0).zip_with(is_ids, texts.fill_null("") == "")
    if not may_be_empty:
        refuse_first(table, is_empty, lambda _: f"{_SIDES[name]} is empty")
    _refuse_unknown_ids(table, name, ids, vocabulary)
    check_same_tokenizer(table, name, ids, vocabulary)
    if is_empty.any():
        ids = pl.select(pl.when(is_empty).then(pl.lit([], IDS)).otherwise(ids)).to_series()
    return pl.DataFrame({f"{name}_ids": ids, name: texts, f"{name}_is_ids": is_ids | is_empty})


def _encode_states(table: Table, states: pl.DataFrame, template: "Template") -> pl.DataFrame:
    """Fill in `x0_ids` for the states that are given as text."""
    if states["x0_is_ids"].all():
        return states
    encoded = pl.concat(
        pl.Series(list(map(list, template.encode_states(chunk.to_list()))), dtype=IDS)
        for chunk in _iter_chunks(states["x0"].set(states["x0_is_ids"], ""))
    )
    ids = states["x0_ids"].zip_with(states["x0_is_ids"], encoded)
    refuse_first(table, ids.list.len() == 0, lambda _: f"{_SIDES['x0']} is empty")
    _refuse_unknown_ids(table, "x0", encoded, template.vocabulary)
    return states.with_columns(x0_ids=ids)


def _refuse_unknown_ids(table: Table, name: str, ids: pl.Series, vocabulary: "Vocabulary") -> None:
    known = pl.Series(vocabulary.ids, dtype=pl.Int32).implode()
    unknown = ids.list.eval(pl.element().filter(~pl.element().is_in(known))).list.first()
    refuse_first(
        table,
        unknown.is_not_null(),
        lambda row: (
            f"the id {unknown[row]} in {_SIDES[name]} is outside the model's vocabulary "
            f"(0 to {vocabulary.ids[-1]}); the ids may come from another tokenizer"
        ),
    )


def _refuse_ids_as_text(table: Table, name: str, texts: pl.Series) -> None:
    lists = texts.str.strip_chars().str.contains(rf"^(?:tensor\()?\[+\s*{_NUMBERS}\s*\]+\)?$")
    if lists.all() and texts.str.contains(r"\d[\s,;]+\d").any():
        raise table.error(
            0,
            f"{name} is {texts[0][:40]!r}, and lists of token ids belong under {name}_ids. "
            f"If it is meant as text, add --set pairs.columns.{name}={name}",
        )


def check_same_tokenizer(table: Table, name: str, ids: pl.Series, vocabulary: "Vocabulary") -> None:
    """Refuse ids that another tokenizer made, judging by the text beside them.

    Text need not encode back to its ids, but ids of about its length should resemble it. One long
    text settles it. Short ones do if there are three or more, and most disagree.
    """
    frame = table.frame
    if not {name, f"{name}_ids"} <= set(frame.columns) or frame[name].dtype != pl.String:
        return
    decoded, mismatches = vocabulary.decode_column(ids.fill_null([])), []
    for row in ((decoded != frame[name]) & ids.is_not_null()).fill_null(False).arg_true():
        text = frame[name][row]
        written, meant = (re.sub(r"[\W_]", "", t.casefold())[:200] for t in (text, decoded[row]))
        blocks = difflib.SequenceMatcher(None, written, meant, autojunk=False).get_matching_blocks()
        shared = sum(block.size for block in blocks if block.size >= min(3, len(written)))
        if (
            2 * shared < len(written)
            and len(ids[row])
            and 0.6 <= len(vocabulary.encode(text)) / len(ids[row]) <= 1.6
        ):
            mismatches.append(row)
            is_conclusive = len(written) >= 8 and len(ids[row]) >= 3
            if is_conclusive or len(mismatches) >= max(3, frame.height / 2):
                raise table.error(
                    row,
                    f"{name} is {text[:50]!r}, but this model reads its ids as {decoded[row][:50]!r}. "
                    "They come from another tokenizer, or the text was edited: choose that "
                    "model, or drop the id columns",
                )
