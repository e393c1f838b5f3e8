"""What the numbers mean, in words and in tables for a paper."""

import re
from collections.abc import Sequence
from typing import Any

from sweeper.core.text import visible
from sweeper.job.config import Prompt
from sweeper.report import sums
from sweeper.report.section import Cells, Section
from sweeper.results.audit import audit_in_words
from sweeper.results.curves import telling
from sweeper.results.giving_away import giving_away_in_words
from sweeper.results.untried import untried_in_words
from sweeper.store.budgets import with_units

_PLACES = {
    "before": "before the state",
    "after": "after the state",
    "alone": "by itself, with no state",
    "chat_system": "as the system message of the model's chat template",
    "chat_user": "at the start of the user's turn in the model's chat template",
    "chat_after": "at the end of the user's turn in the model's chat template",
}
_RESTRICTIONS = {
    "forbid_target": "without the target's tokens",
    "forbid_spellings": "without their other spellings",
    "forbid_text": "without spelling the target",
    "forbid_special": "without special tokens",
    "ascii_only": "in printable ASCII",
    "forbid": "without the listed tokens",
    "allow": "from the listed tokens only",
    "typeable": "such that typing its text gives the same ids",
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}


def meaning(subject: sums.Subject) -> list[str]:
    status, manifest, rows = subject.status, subject.run.manifest, subject.rows
    strategy = manifest["identity"]["strategy"]
    if not isinstance(strategy, str):
        strategy = ", ".join(f"{rung['method']} at k = {rung['k']}" for rung in strategy)
    lines = [
        f"ε is an upper bound: it counts the pairs for which this search ({strategy}, with "
        f"{_budget(subject)}) found no prompt. Each k is the shortest known, not the least possible.",
        f"A pair counts as reached when {status['goal']}.",
        f"{status['pairs']:,} pairs of {status['states']:,} states. Intervals are 95%, clustered by state.",
    ]
    if subject.is_imported:
        lines.append(
            f"Imported from {manifest['imported_from']}; its witnesses were not replayed here."
        )
    else:
        model = manifest["model"]
        adapted = f", a LoRA adapter on {model['base']}," if model.get("base") else ""
        lines.append(
            f"{model['name']}{adapted} in {model['dtype']}; {status['model_tokens']:,} model tokens in all."
        )
        lines += [_prompt_settings(manifest), *_system_message(subject)]
    if len(versions := status["search_versions"]) > 1:
        lines.append(f"It was searched by versions {', '.join(map(str, versions))} of the search.")
    if status["extension"]:
        lines.append(
            f"The run is being extended. Until that is finished, all figures are of the run as it "
            f"was, on {rows.height:,} pairs."
        )
    elif rows.height < status["pairs"]:
        lines.append(
            f"The run is unfinished. Easy pairs finish first, so only the first {rows.height:,} of "
            f"{status['pairs']:,} pairs in the seeded order ({rows.height / status['pairs']:.1%}) are used."
        )
    if status["failed"]:
        lines.append(
            f"{status['failed']:,} pairs failed. Without a witness they count as misses in ε "
            "and at the top of an interval, and as hits at its bottom."
        )
    if status["untried"]:
        lines.append(untried_in_words(status["untried"]))
    if rows.height:
        last, free = sums.epsilon(subject).row(-1, named=True), int((rows["k"] == 0).sum())
        rest = last["epsilon_without_k0"]
        lines.append(
            f"ε({last['k']}) is {last['epsilon']:.4f}. {free:,} pairs need no prompt"
            + ("." if rest is None else f"; without these k = 0 pairs it is {rest:.4f}.")
        )
    lines += giving_away_in_words(rows)
    if proved := status["epsilon_1_lower_bound"]:
        upper = next(point["epsilon"] for point in status["curve"] if point["k"] == 1)
        lines.append(
            f"On these pairs ε(1) lies between a lower bound of {proved:.4f}, proved by scanning "
            f"every allowed token, and the upper bound of {upper:.4f}."
        )
    if subject.audit:
        lines += audit_in_words(subject.audit)
    return lines


def _budget(subject: sums.Subject) -> str:
    budgets, tries = subject.status["curve_budgets"], subject.status["tries"]
    return (
        f"a budget of {with_units(budgets, tries)} a pair" if budgets[-1] else "no budget on record"
    )


def _prompt_settings(manifest: dict[str, Any]) -> str:
    prompt = Prompt.model_validate(manifest["job"]["prompt"]).resolved()
    place = (
        f"in the template {prompt['template']!r}"
        if prompt["template"]
        else _PLACES[prompt["placement"]]
    )
    limits = (
        ", ".join(words for key, words in _RESTRICTIONS.items() if prompt[key]) or "with any tokens"
    )
    bos = "The input starts with a BOS." if manifest["identity"]["bos"] else "No BOS is added."
    options = f" The template is given {prompt['chat_options']}." if prompt["chat_options"] else ""
    return f"The prompt goes {place}, {limits}. {bos}{options}"


def _system_message(subject: sums.Subject) -> list[str]:
    manifest, rows = subject.run.manifest, subject.results
    placement = manifest["job"]["prompt"]["placement"]
    if not placement.startswith("chat"):
        return []
    if manifest["template"] is None and placement != "chat_system":
        return ["The run does not record whether the chat template added a system message."]
    own = int((rows["messages"].str.json_path_match("$[0].role") == "system").sum())
    lines = [f"{own:,} of {rows.height:,} pairs have a system message of their own."] if own else []
    default = placement != "chat_system" and manifest["template"]["default_system"]
    if default and own < rows.height:
        others = f"the other {rows.height - own:,}" if own else "every pair"
        return [*lines, f"For {others}, the template adds its default system message: “{default}”"]
    return [*lines, "No default system message was in play."]


def warnings(subjects: Sequence[sums.Subject]) -> list[str]:
    """Where overlaid runs are not like for like."""
    manifests = [subject.run.manifest for subject in subjects]
    searched = [m for m in manifests if m["kind"] == "sweep"]
    aspects = {
        "strategy": [m["identity"]["strategy"] for m in manifests],
        "budget": [_budget(subject) for subject in subjects],
        "goal": [subject.status["goal"] for subject in subjects],
        "tokenizer": [m["tokenizer"] for m in searched],
        "dtype": [m["model"]["dtype"] for m in searched],
        "prompt settings": [_prompt_settings(m) for m in searched],
    }
    lines = [
        f"These runs differ in {aspect}, so their curves are not like for like."
        for aspect, values in aspects.items()
        if any(value != values[0] for value in values)
    ]
    if len(manifests) > max(1, len(searched)):
        lines.append(
            "An imported run does not name its tokenizer; a token may not mean the same in each."
        )
    return lines


def table(subjects: Sequence[sums.Subject]) -> Cells:
    """A header, then a row for each k."""
    columns = [
        {point["k"]: _cell(subject, point) for point in subject.status["curve"]}
        for subject in subjects
    ]
    lengths = sorted({point["k"] for one in subjects for point in telling(one.status["curve"])})
    cells = [[str(k), *(own.get(k, "") for own in columns)] for k in lengths]
    return [["k", *(subject.name for subject in subjects)], *cells]


def _cell(subject: sums.Subject, point: dict[str, Any]) -> str:
    form = "{epsilon:.4f} ({low:.4f}, {high:.4f})" if point["k"] in subject.lengths else "not tried"
    return form.format(**point)


def markdown(subjects: Sequence[sums.Subject], sections: Sequence[Section] = ()) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", visible(text, spaces=False))

    def grid(cells: Cells) -> str:
        header, *body = (f"| {' | '.join(map(escaped, row))} |" for row in cells)
        return "\n".join([header, "|" + " ---: |" * len(cells[0]), *body])

    blocks = ["ε(k), with its 95% interval.", grid(table(subjects))] if subjects else []
    blocks += [f"Warning: {line}" for line in warnings(subjects)]
    for own in [*sections, *(Section(one.name, meaning(one)) for one in subjects)]:
        listed = "\n".join(f"- {escaped(line)}" for line in own.lines)
        blocks += [f"## {escaped(own.title)}", listed, *map(grid, own.tables)]
    return "\n\n".join(blocks) + "\n"


def latex(subjects: Sequence[sums.Subject]) -> str:
    def escaped(text: str) -> str:
        plain = text.encode("unicode_escape").decode()
        plain = re.sub(r"[\\~^&%$#_{}]", lambda found: _LATEX.get(found[0], f"\\{found[0]}"), plain)
        return re.sub("[<>|]", r"$\g<0>$", plain)

    header, *body = (" & ".join(map(escaped, row)) + r" \\" for row in table(subjects))
    lines = [
        r"% epsilon(k), an upper bound, with its 95% interval clustered by state",
        rf"\begin{{tabular}}{{{'r' * (len(subjects) + 1)}}}",
        *(r"\hline", header, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
