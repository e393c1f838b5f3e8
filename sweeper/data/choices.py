"""Reads rows that have choices, and lays out an exam's as lm-evaluation-harness does for MMLU."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.data.header import LETTER_COLUMNS, normalise_heading
from sweeper.data.tables import Table, parse_list
from sweeper.store.columns import PAIR_COLUMNS, make_nulls

log = logging.getLogger(__name__)

CHOICE_COLUMNS = ("choices", "choices_ids")
EXAM_COLUMNS = ("options", "answerkey", *LETTER_COLUMNS)
"""Other headings under which exams are published. They are read only in one."""
_SCHEMA = {name: PAIR_COLUMNS[name] for name in CHOICE_COLUMNS}
_LIKE_CHOICES = (
    r"(?<![a-z])(choices?|options?|endings?|op[a-d])(?![b-z][a-z])|^(answer.?|\()[a-d]\)?$"
)
_LABEL = r"^(-?[0-9]{1,2}(\.0)?|\(?[A-Za-z][).]?)$"


@dataclass(frozen=True)
class Options:
    """One row's choices, with the labels under which they were published, if any."""

    texts: list[str]
    labels: Sequence[str] = ()

    def find(self, answer: str | None) -> int | None:
        """The place of the choice that a label, a letter or an index from 0 points to."""
        if (label := (answer or "").strip()) in self.labels:
            return self.labels.index(label)
        if not re.match(_LABEL, label):
            return None
        letter = label.strip("().").upper()
        place = ascii_uppercase.index(letter) if letter.isalpha() else int(float(label))
        return place if 0 <= place < len(self.texts) else None


def parse_choices(
    table: Table, targets: str, delimit: Callable[[str | None], str], is_judged: bool
) -> Table:
    """Set the `CHOICE_COLUMNS`, with a row for each choice that `pairs.targets` asks for.

    `delimit` gives what goes in front of an option's letter, after a row's prefill. An exam that
    `is_judged` is laid out, and its letters are not compared.
    """
    table = _adopt_exam_columns(table)
    frame = table.frame
    if not any(name in frame and table.is_filled(name) for name in CHOICE_COLUMNS):
        _refuse_unread_choices(table)
        if targets != "ground_truth":
            raise InputError(f"pairs.targets is '{targets}', and {table.path} has no choices.")
        return replace(table, frame=frame.with_columns(make_nulls(*CHOICE_COLUMNS)))
    rows, options = frame.to_dicts(), []
    for number, row in enumerate(rows):
        try:
            row["y"] = None if row.get("y") is None else str(row["y"])
            row["choices_ids"] = _parse_ids(row.get("choices_ids"))
            options.append(_parse_options(row.get("choices"), row["choices_ids"]))
        except InputError as error:
            raise table.error(number, str(error).rstrip(".")) from None
    is_exam, origins, changes = _is_exam(table, rows, options), [], []
    if not is_exam and all(
        listed.labels and row["y"] in listed.texts
        for row, listed in zip(rows, options, strict=True)
    ):
        is_exam = True  # labelled choices, and the right one written out
        for row, listed in zip(rows, options, strict=True):
            row["y"] = listed.labels[listed.texts.index(row["y"])]
    for number, (row, listed) in enumerate(zip(rows, options, strict=True)):
        try:
            cells = {"x0": row.get("x0"), "y": row["y"], "choices_ids": row["choices_ids"]}
            cells["choices"] = listed.texts or None
            if is_exam:
                cells |= _lay_out(row, listed, delimit(row.get("prefill")))
            variants = list(_list_wrong(row, cells)) if targets == "wrong" else [cells]
        except InputError as error:
            raise table.error(number, str(error).rstrip(".")) from None
        origins += [number] * len(variants)
        changes += [
            pair | {"choices": None} if is_exam and is_judged else pair for pair in variants
        ]
    changed = pl.DataFrame(changes, {"x0": pl.String, "y": pl.String, **_SCHEMA})
    table = table.take(origins)
    frame = table.frame.with_columns(changed).drop(["y_ids"] * (targets == "wrong"), strict=False)
    return replace(table, frame=frame)


def _adopt_exam_columns(table: Table) -> Table:
    """Read the `EXAM_COLUMNS` as y and `choices`, where the answers point into them."""
    frame, used = table.frame, []
    if "choices" in frame and "answerkey" in frame and "y" not in frame:
        frame, used = frame.with_columns(y="answerkey"), ["answerkey"]
    if "choices" not in frame and "y" in frame and not frame["y"].dtype.is_nested():
        answers = frame["y"].cast(pl.String).fill_null("")
        # Beside other answers, columns a and b in lower case are as likely to be the user's own.
        any_case = answers.str.contains(r"^\s*[A-Ja-j]\s*$").all()
        letters = [
            n
            for n in LETTER_COLUMNS
            if n.upper() in table.ignored or (any_case and n in table.ignored)
        ]
        if "options" in frame:
            if _are_labels(frame) or _are_among(answers, frame["options"]):
                frame, used = frame.with_columns(choices="options"), ["options"]
        elif _are_options(letters, frame):
            cells = frame.select(pl.col(letters).cast(pl.String).replace("", None)).rows()
            listed = pl.Series([json.dumps(_label_cells(row)) for row in cells])
            if _are_labels(frame) or _are_among(answers, listed):
                frame, used = frame.with_columns(choices=listed), letters
    ignored = [heading for heading in table.ignored if normalise_heading(heading) not in used]
    own = pl.DataFrame(
        [column for column in table.own if normalise_heading(column.name) not in used]
    )
    return replace(table, frame=frame, ignored=ignored, own=own)


def _label_cells(cells: Sequence[str | None]) -> dict[str, str | None]:
    """Give a row's choices their letters. Empty cells at its end are no choices."""
    count = max((place for place, cell in enumerate(cells, 1) if cell), default=0)
    return dict(zip(ascii_uppercase[:count], cells, strict=False))


def _are_among(answers: pl.Series, cells: pl.Series) -> bool:
    """Whether each answer is the text of one of its row's choices."""
    try:
        both = zip(answers, cells.to_list(), strict=True)
        return all(answer in _parse_options(cell, None).texts for answer, cell in both)
    except InputError:
        return False


def _are_options(letters: Sequence[str], frame: pl.DataFrame) -> bool:
    """Beside answers that are numbers, only A and B could as well be the terms of a sum."""
    least = 2 if frame["y"].cast(pl.String).str.contains("[A-Za-z]").any() else 3
    return len(letters) >= least and tuple(letters) == LETTER_COLUMNS[: len(letters)]


def _are_labels(frame: pl.DataFrame) -> bool:
    if "y" not in frame or frame["y"].dtype.is_nested():
        return False
    answers = frame["y"].cast(pl.String).str.strip_chars().drop_nulls()
    return 2 * answers.str.contains(_LABEL).sum() >= len(answers) > 0


def _refuse_unread_choices(table: Table) -> None:
    names = [name for name in table.ignored if re.search(_LIKE_CHOICES, name.lower())]
    if names and _are_labels(table.frame):
        raise InputError(
            f"{table.path} is multiple choice: its answers point into the column {names[0]}, which "
            f"the model would not see. If that holds a list, add --set pairs.columns.choices="
            f"{names[0]}; if there is a column for each choice, call them A, B, C and so on."
        )


def _parse_options(cell: Any, ids: list[list[int]] | None) -> Options:
    listed, labels = parse_list(cell) or [], list[Any]()
    if isinstance(listed, dict):
        labels, listed = (
            (listed.get("label") or [], listed["text"])
            if "text" in listed
            else ([*listed], [*listed.values()])
        )
    elif isinstance(listed, list) and all(isinstance(item, dict) for item in listed):
        labels, listed = (
            [item.get("label") for item in listed],
            [item.get("text") for item in listed],
        )
    is_list = isinstance(listed, list | tuple) and isinstance(labels, list)
    if not is_list or not all(type(text) in (str, int, float) for text in listed):
        raise InputError('choices should be a list of texts in quotes, such as ["red", "blue"]')
    if len(listed or ids or ()) < 2:
        raise InputError(
            'choices should hold two or more, with commas between them: ["red", "blue"]'
        )
    return Options(list(map(str, listed)), list(map(str, labels))[: len(listed)])


def _parse_ids(cell: Any) -> list[list[int]] | None:
    listed = parse_list(cell) or []
    if not isinstance(listed, list) or not all(
        isinstance(ids, list) and ids and all(type(n) is int and 0 <= n < 2**31 for n in ids)
        for ids in listed
    ):
        raise InputError("choices_ids should be lists of token ids, such as [[12], [34, 56]]")
    return listed or None


def _is_exam(table: Table, rows: Sequence[Mapping[str, Any]], options: Sequence[Options]) -> bool:
    """Whether the answers point to choices, and are not their texts. A whole file is of one kind."""
    both = list(zip(rows, options, strict=True))
    if all(row["y"] in listed.texts for row, listed in both):
        is_named_y = normalise_heading(table.headings.get("y", "")) == "y"
        places = [(listed.find(row["y"]), listed.texts.index(row["y"])) for row, listed in both]
        are_pointers = not is_named_y and all(pointed is not None for pointed, _ in places)
        if are_pointers and any(pointed != spelt for pointed, spelt in places):
            log.warning(
                "%s: each answer is read as a letter, or an index from 0, though it is also the "
                "text of a choice. If they are texts, call their column y.",
                table.path,
            )
        return are_pointers
    has_ids = any(row.get("y_ids") or row["choices_ids"] for row in rows)
    has_labels = any(listed.labels for listed in options)
    return not has_ids and (has_labels or _are_labels(table.frame))


def _lay_out(row: Mapping[str, Any], options: Options, delimiter: str) -> dict[str, Any]:
    if (right := options.find(row["y"])) is None:
        last = len(options.texts) - 1
        raise InputError(
            f"the answer {row['y']!r:.40} points to none of the choices. It should be a letter, or "
            f"an index from 0 to {last}"
        )
    if len(options.texts) > len(ascii_uppercase):
        raise InputError(f"it has more choices than the {len(ascii_uppercase)} letters")
    if not isinstance(question := row.get("x0"), str) or not question.strip() or row.get("x0_ids"):
        raise InputError("the question should be text, since the choices are written below it")
    lettered = list(zip(ascii_uppercase, options.texts, strict=False))
    # "(A) and (B)" is no label with a text, but speaks of statements in the question.
    labels = [re.match(rf"\(?{letter}\) *(?=\S)(?!.*\([A-Z]\))", text) for letter, text in lettered]
    starts = [label.end() if label and all(labels) else 0 for label in labels]
    lines = [f"{letter}. {text[at:]}" for (letter, text), at in zip(lettered, starts, strict=True)]
    letters = [delimiter + letter for letter in ascii_uppercase[: len(lines)]]
    state = "\n".join([question.strip(), *lines, "Answer:"])
    return {"x0": state, "y": letters[right], "choices": letters}


def _list_wrong(row: Mapping[str, Any], cells: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if row.get("y_any") or cells["y"] not in (cells["choices"] or ()):
        raise InputError("pairs.targets is 'wrong', so y should be the text of one of the choices")
    return (cells | {"y": text} for text in dict.fromkeys(cells["choices"]) if text != cells["y"])
