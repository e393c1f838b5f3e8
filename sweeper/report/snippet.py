"""A few lines of plain transformers that replay a witness."""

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
_LEAD = """
for _ in range({count}):  # {what}
    ids.append(logits(ids)[-1].argmax().item())
"""
_CHOICES = """
def score(choice):
    odds = (logits(ids + choice[:-1])[-len(choice) :].double() / {temperature!r}).log_softmax(-1)
    return odds[range(len(choice)), choice].sum()

shares = torch.stack([score(choice) for choice in targets + rivals]).softmax(0).cpu()
ours, theirs = shares[: len(targets)], shares[len(targets) :]
print(shares.tolist(), bool({test}))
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

    Its parts are `loading`, a row's `ids`, and what `format_wanted` and `format_check` give for it.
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
        """The lines that let the model write what it wrote before, and say what should follow."""
        goal, lines = self.manifest.goal, []
        if goal.reasoning:
            lines.append(_LEAD.format(count=len(row["reasoning_ids"]), what="its reasoning"))
            lines += [f"ids += {list(goal.reasoning.then_ids)}"] * bool(goal.reasoning.then)
        if goal.within and not goal.is_greedy:
            lines.append(_LEAD.format(count=len(row["said_ids"]), what="its own words"))
        return "\n".join(line.strip() for line in [*lines, self._format_targets(row)])

    def format_trial(self, row: Mapping[str, Any]) -> str:
        """The same for a stored pair, of which it is not known what the model wrote."""
        goal = self.manifest.goal
        is_open = goal.is_greedy and (goal.avoid or row["y_any_ids"]) and not row["choices_ids"]
        if is_open or goal.free_tokens or goal.reasoning:
            count = goal.free_tokens + len(row["y_ids"])
            lead = _LEAD.format(count=count, what="greedy decoding").strip()
            return f"{lead}\nprint(repr(tokenizer.decode(ids[-{count}:])))"
        row = {**row, "said_ids": None}
        return f"{self.format_wanted(row)}\n{self.format_check(row)}"

    def format_check(self, row: Mapping[str, Any]) -> str:
        goal = self.manifest.goal
        if row["choices_ids"]:
            return _CHOICES.format(temperature=goal.temperature, test=self._test_shares()).strip()
        lines = _GREEDY if goal.is_greedy else _PROBABILITY if goal.probability else _DISTANCE
        return lines.format(**vars(goal), chance="1 - total" if goal.avoid else "total").strip()

    def _format_targets(self, row: Mapping[str, Any]) -> str:
        goal, targets = self.manifest.goal, row["y_any_ids"] or [row["y_ids"]]
        if choices := row["choices_ids"]:
            rivals = [
                list(ids) for ids in dict.fromkeys(map(tuple, choices)) if [*ids] not in targets
            ]
            weights = f"\nweights = torch.tensor({row['y_weights']})" * bool(row["y_weights"])
            return f"targets, rivals = {targets}, {rivals}{weights}"
        if goal.distance is not None:
            odds = zip(targets, row["y_weights"], strict=True)
            return f"odds = {[(token, weight) for (token,), weight in odds]}"
        if goal.judge:
            return f"expected = {row['said_ids']}  # the reply that was judged"
        answers = goal.answers(list(map(tuple, targets)))
        if goal.probability is not None:
            return f"answers = {list(map(list, Tree(answers).answers))}"
        return f"expected = {row['said_ids'] or list(answers[0])}"

    def _test_shares(self) -> str:
        goal = self.manifest.goal
        if goal.distance is not None:
            return f"1 - ours.minimum(weights / weights.sum()).sum() <= {goal.distance!r}"
        if goal.probability is not None:
            return f"{'theirs' if goal.avoid else 'ours'}.sum() >= {goal.probability!r}"
        return f"ours.max() {'<=' if goal.avoid else '>'} theirs.max()"


def _format_arguments(source: str, revision: str) -> str:
    return repr(source) if is_folder(source) else f"{source!r}, revision={revision!r}"
