"""A few lines of plain transformers that replay a witness. Names enter them only through `repr`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sweeper.core.tree import Tree
from sweeper.report.names import is_folder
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


@dataclass(frozen=True)
class ReplaySnippet:
    """The code that replays a run's witnesses, and ends by printing True.

    Its parts are `loading`, a row's `ids`, what `format_wanted` gives for that row, and `check`.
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
