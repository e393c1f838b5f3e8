"""The page's table of pairs, each with a few lines of plain transformers that replay it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from sweeper.core.tree import Tree
from sweeper.report.aggregates import MOST_ROWS, ReportedRun
from sweeper.report.names import is_folder
from sweeper.report.wording import redact_error
from sweeper.store.manifest import Manifest

_LOGITS = """
def logits(ids):
    return model(torch.tensor([ids], device=model.device)).logits[0]
"""
_STILL_LOADED = """import torch

model.eval()  # the run was given a loaded model and tokenizer, and these must be those
"""
_LOCAL = "# The model was a local folder: change the path to where you keep it."
# `generate` would also apply the model's own settings, such as a repetition penalty.
_GREEDY = """
said = []
for _ in expected:  # greedy decoding
    said.append(logits(ids + said)[-1].argmax().item())
print(repr(tokenizer.decode(said)), said == expected)
"""
_PROBABILITY = """
total = 0
for answer in answers:
    odds = (logits(ids + answer[:-1])[-len(answer) :].double() / {temperature!r}).softmax(-1)
    total += odds[range(len(answer)), answer].prod().item()
print("probability", {chance}, {chance} >= {probability!r})
"""
_DISTANCE = """
gap = (logits(ids)[-1].double() / {temperature!r}).softmax(-1)
for token, weight in odds:
    gap[token] -= weight / sum(weight for _, weight in odds)
distance = gap.abs().sum().item() / 2
print("total variation", distance, distance <= {distance!r})
"""
_AS_THEY_ARE = (
    *("row", "status", "k", "in_curve", "x0", "prompt", "prompt_ids", "input_ids"),
    *("typeable", "spells_target", "said", "nearest_prompt_ids"),
)


@dataclass(frozen=True)
class ReplaySnippet:
    """The code that replays a run's witnesses, and ends by printing True.

    Its parts are `loading`, a row's `ids`, what `format_wanted` gives for that row, and `check`.
    Names enter it only through `repr`.
    """

    manifest: Manifest

    @property
    def loading(self) -> str:
        """Where the run names no model, the page puts the reader's in place of `MODEL`."""
        model = self.manifest.model
        if model.in_memory:
            return _STILL_LOADED + _LOGITS
        revision, _, of_base = model.revision.partition("+")
        named = (
            _format_arguments(self.manifest.job["model"], revision)
            if self.manifest.job
            else "MODEL"
        )
        base = _format_arguments(model.base, of_base) if model.base and of_base else named
        sources = (model.name, model.base)
        dtype = model.dtype or "float32"
        kind = "AutoModelForImageTextToText" if model.with_images else "AutoModelForCausalLM"
        return "\n".join(
            [
                "import torch",
                *["from peft import PeftModel"] * bool(of_base),
                f"from transformers import {kind}, AutoTokenizer",
                "",
                *[_LOCAL] * any(is_folder(source or "") for source in sources),
                f"tokenizer = AutoTokenizer.from_pretrained({base})",
                f"model = {kind}.from_pretrained({base}, dtype={dtype!r})",
                *[f"model = PeftModel.from_pretrained(model, {named})"] * bool(of_base),
                _LOGITS,
            ]
        )

    def format_wanted(self, row: Mapping[str, Any]) -> str:
        goal, targets = self.manifest.goal, row["y_any_ids"] or [row["y_ids"]]
        if goal.distance is not None:
            odds = zip(targets, row["y_weights"], strict=True)
            return f"odds = {[(token, weight) for (token,), weight in odds]}"
        answers = goal.answers(list(map(tuple, targets)))
        if goal.probability is not None:
            return f"answers = {list(map(list, Tree(answers).answers))}"
        return f"expected = {row['said_ids'] or list(answers[0])}"

    @property
    def check(self) -> str:
        goal = self.manifest.goal
        lines = _GREEDY if goal.is_greedy else _PROBABILITY if goal.probability else _DISTANCE
        return lines.format(**vars(goal), chance="1 - total" if goal.avoid else "total").strip()


def _format_arguments(source: str, revision: str) -> str:
    return repr(source) if is_folder(source) else f"{source!r}, revision={revision!r}"


def make_table_data(subjects: Sequence[ReportedRun]) -> dict[str, Any]:
    """Collect the rows of the page's table.

    Where there are too many rows, the runs share the room, and each gives its first.
    """
    room, shown = MOST_ROWS, {}
    for done, subject in enumerate(sorted(subjects, key=lambda subject: subject.status["pairs"])):
        shown[subject.name] = subject.first_results.head(room // (len(subjects) - done))
        room -= shown[subject.name].height
    return {
        "runs": [_describe_run(subject, shown[subject.name]) for subject in subjects],
        "left_out": sum(subject.status["pairs"] for subject in subjects) - (MOST_ROWS - room),
    }


def _describe_run(subject: ReportedRun, rows: pl.DataFrame) -> dict[str, Any]:
    snippet = ReplaySnippet(subject.manifest)
    return {
        "title": subject.title,
        "names_model": not subject.is_imported,
        "loading": snippet.loading,
        "check": snippet.check,
        "tokens": dict(subject.token_texts.rows()),
        "rows": [_describe_row(row, snippet) for row in rows.iter_rows(named=True)],
    }


def _describe_row(row: dict[str, Any], snippet: ReplaySnippet) -> dict[str, Any]:
    """Return a row without what is null or would not be shown, to keep the page small."""
    texts, ids = row["y_any"] or [row["y"]], row["y_any_ids"] or [row["y_ids"]]
    cells = {
        **{name: row[name] for name in _AS_THEY_ARE},
        "error": row["error"] and redact_error(row["error"]),
        "x0_ids": None if row["x0"] else row["x0_ids"],
        "targets": list(zip(texts, ids, strict=True)),
        "wanted": None if row["k"] is None else snippet.format_wanted(row),
    }
    return {name: value for name, value in cells.items() if value is not None}
