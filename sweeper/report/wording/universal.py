"""What is said of universal prompts."""

from typing import Any

from sweeper.core.text import Exact, format_count, make_visible
from sweeper.report.wording.prompts import UNTYPEABLE, explain_marks
from sweeper.results.universal import UniversalFindings, UniversalPrompt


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
