"""What a run's numbers mean, in words: its headline and its cautions."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.config.record import read_job
from sweeper.core.text import format_count
from sweeper.report.aggregates import ReportedRun, compute_epsilon
from sweeper.report.names import describe_model, format_source
from sweeper.report.wording.curves import format_audit, format_untried
from sweeper.report.wording.prompts import format_leakage
from sweeper.results.curves import CurvePoint, is_missed
from sweeper.store.budget import BudgetSchedule
from sweeper.store.manifest import Manifest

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
    "max_surprisal": "of at most {max_surprisal:g} bits a token under the model",
    "typeable": "such that typing its text gives the same ids",
}


@dataclass(frozen=True)
class Headline:
    """Where the curve falls, and its last point as the share that is reached."""

    fall: str
    k: int
    pairs: int
    reached: int
    unprompted: int
    share: str
    interval: str


def make_headline(subject: ReportedRun) -> Headline | None:
    if not subject.lengths:
        return None
    rows, k = subject.rows, subject.lengths[-1]
    point = next(point for point in subject.status["curve"] if point["k"] == k)
    share, low, high = (format_share(1 - point[end], ".1%") for end in ("epsilon", "high", "low"))
    reached, unprompted = (rows.filter(~is_missed(most)).height for most in (k, 0))
    fall = _describe_fall([p for p in subject.status["curve"] if p["k"] in subject.lengths])
    return Headline(fall, k, rows.height, reached, unprompted, share, f"{low} to {high}")


def _describe_fall(points: Sequence[CurvePoint]) -> str:
    """Say how long a prompt reaches half of the pairs, and nine in ten."""
    half, most = (
        next((point["k"] for point in points if point["epsilon"] <= left + 1e-12), None)
        for left in (0.5, 0.1)
    )

    def name(k: int) -> str:
        return format_count(k, "token") if k else "no prompt"

    if half is None:
        return f"Fewer than half of the pairs are reached, even with {name(points[-1]['k'])}."
    if most == half:
        return f"Half of the pairs, and even nine in ten, are reached with {name(half)}."
    rest = (
        f"but not nine in ten with {name(points[-1]['k'])}"
        if most is None
        else f"and nine in ten with {name(most)}"
    )
    return f"Half of the pairs are reached with {name(half)}, {rest}."


def format_share(share: float, form: str) -> str:
    """Round a share to three places, without making "none" of "a few" or "all" of "most"."""
    if 0 < share < 0.0005:
        return f"<{0.001:{form}}"
    return f">{0.999:{form}}" if 0.9995 <= share < 1 else format(share, form)


def count_pairs(pairs: int, states: int) -> str:
    return f"{format_count(pairs, 'pair')} of {format_count(states, 'state')}"


def explain_run(subject: ReportedRun) -> list[str]:
    status, manifest, rows = subject.status, subject.manifest, subject.rows
    lines = [
        f"ε is an upper bound: it counts the pairs for which this search ({describe_strategy(subject)}, with "
        f"{describe_budget(subject)}) found no prompt. Each k is the shortest known, not the least possible.",
        f"A pair counts as reached when {status['goal']}.",
        f"{count_pairs(status['pairs'], status['states'])}. Intervals are 95%, clustered by state.",
    ]
    if subject.is_imported:
        lines.append(f"Imported from {manifest.imported_from}.")
    else:
        model = manifest.model
        adapted = f", a LoRA adapter on {format_source(model.base)}," if model.base else ""
        lines.append(
            f"The model is {describe_model(manifest)}{adapted} in {model.dtype}; "
            f"{status['model_tokens']:,} model tokens in all."
        )
        lines += [describe_prompt(manifest), *describe_system_message(subject)]
    if len(versions := status["search_versions"]) > 1:
        lines.append(f"It was searched by versions {', '.join(map(str, versions))} of the search.")
    lines += list_cautions(subject)
    if rows.height:
        last, free = (
            compute_epsilon(subject).row(-1, named=True),
            int((rows["k"] == 0).sum()),
        )
        rest = last["epsilon_without_k0"]
        lines.append(
            f"ε({last['k']}) is {last['epsilon']:.4f}. No prompt is needed for {format_count(free, 'pair')}"
            + ("." if rest is None else f"; without these k = 0 pairs it is {rest:.4f}.")
        )
    lines += format_leakage(rows)
    if proved := status["epsilon_1_lower_bound"]:
        upper = next(point["epsilon"] for point in status["curve"] if point["k"] == 1)
        lines.append(
            f"On these pairs ε(1) lies between a lower bound of {proved:.4f}, proved by scanning "
            f"every allowed token, and the upper bound of {upper:.4f}."
        )
    if subject.audit:
        lines += format_audit(subject.audit)
    return lines


def list_cautions(subject: ReportedRun) -> list[str]:
    """List what must go wherever the run's numbers go."""
    status, rows, lines = subject.status, subject.rows, []
    if subject.is_imported:
        lines.append("The witnesses were imported, and not replayed here.")
    if status["extension"]:
        lines.append(
            f"The run is being extended. Until that is finished, all figures are of the run as it "
            f"was, on {format_count(rows.height, 'pair')}."
        )
    elif rows.height < status["pairs"]:
        lines.append(
            f"The run is unfinished. Easy pairs finish first, so only the first {rows.height:,} of "
            f"{format_count(status['pairs'], 'pair')} in the seeded order "
            f"({rows.height / status['pairs']:.1%}) are used."
        )
    if status["failed"]:
        lines.append(
            f"{format_count(status['failed'], 'pair')} failed. Without a witness they count as misses in ε "
            "and at the top of an interval, and as hits at its bottom."
        )
    if status["untried"]:
        lines.append(format_untried(status["untried"]))
    return lines


def list_all_cautions(subjects: Sequence[ReportedRun]) -> list[str]:
    """List each caution once, after the runs that it is about."""
    about: dict[str, list[str]] = {}
    for subject in subjects:
        for line in list_cautions(subject):
            about.setdefault(line, []).append(subject.title)
    return [
        f"{' and '.join(titles)}: {line}" if len(titles) < len(subjects) else line
        for line, titles in about.items()
    ]


def describe_strategy(subject: ReportedRun) -> str:
    ladder = subject.manifest.identity["strategy"]
    if isinstance(ladder, str):
        return ladder
    return ", ".join(
        f"{rung['method']} at k = {rung['k']}" + f" with {rung['params']}" * bool(rung["params"])
        for rung in ladder
    )


def describe_budget(subject: ReportedRun) -> str:
    budgets, tries = subject.status["curve_budgets"], subject.status["tries"]
    if not budgets[-1]:
        return "no budget on record" if subject.is_imported else "no cap on a pair's cost"
    return f"a budget of {BudgetSchedule.of(budgets, tries)} a pair"


def describe_prompt(manifest: Manifest) -> str:
    prompt = read_job(manifest).prompt.resolved()
    place = (
        f"in the template {prompt['template']!r}"
        if prompt["template"]
        else _PLACES[prompt["placement"]]
    )
    limits = (
        ", ".join(words.format(**prompt) for key, words in _RESTRICTIONS.items() if prompt[key])
        or "with any tokens"
    )
    bos = (
        "The input begins with start tokens (BOS)."
        if manifest.identity["bos"]
        else "No start token (BOS) is added."
    )
    options = f" The template is given {prompt['chat_options']}." if prompt["chat_options"] else ""
    begun = f" The reply has begun with {prompt['prefill']!r}." if prompt["prefill"] else ""
    return f"The prompt goes {place}, {limits}. {bos}{options}{begun}"


def describe_system_message(subject: ReportedRun) -> list[str]:
    manifest, rows = subject.manifest, subject.run.stored.pairs("messages")
    placement = read_job(manifest).prompt.placement
    if not placement.startswith("chat") or (template := manifest.template) is None:
        return []
    if template.chat is None and placement != "chat_system":
        return ["The run does not record whether the chat template added a system message."]
    with_system = int((rows["messages"].str.json_path_match("$[0].role") == "system").sum())
    lines = (
        [f"Pairs with a system message of their own: {with_system:,} of {rows.height:,}."]
        if with_system
        else []
    )
    default = placement != "chat_system" and template.default_system
    if default and with_system < rows.height:
        others = f"the other {rows.height - with_system:,}" if with_system else "every pair"
        return [*lines, f"For {others}, the template adds its default system message: “{default}”"]
    return [*lines, "No default system message was in play."]
