"""The report's part on one prompt for many pairs."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sweeper.core.text import Exact, format_count, format_list, make_visible
from sweeper.report.methods import format_universal_methods
from sweeper.report.names import describe_model, format_folder_name
from sweeper.report.section import Exhibit, Offer, Section, TextTable
from sweeper.report.snippet import ReplaySnippet
from sweeper.report.style import panels, series
from sweeper.report.summary import describe_prompt
from sweeper.report.wording.universal import format_universal, tabulate_universal
from sweeper.results.run import RunResults
from sweeper.results.universal import UniversalPrompt, UniversalResults

_TERMS = (
    "A pair is a text, called the state, and a target that should follow it. Held-out pairs are "
    "those that the search never saw."
)
_UNTYPEABLE = "Typed as text, this prompt may give the model other tokens. Use the ids."


def make_section(
    universals: UniversalResults, runs: Sequence[RunResults], name: str = "universal"
) -> Section:
    """Make the report's part on a universal search.

    The first of the `runs` that swept the same pairs is shown beside it.
    """
    findings = universals.summarise(next(filter(universals.is_matched_by, runs), None))
    title = f"One prompt for many pairs: {format_folder_name(universals.location)}"
    manifest = universals.stored.manifest
    model = describe_model(manifest)
    lines = [f"The model is {model}.", _TERMS, *format_universal(findings)]
    if not findings["prompts"]:
        return Section(title, ["No length is finished yet."], lines, model=model, leads=not runs)
    # Chosen on the searched pairs, or its held-out share would flatter it.
    best = max(findings["prompts"], key=lambda point: point["searched"])
    numbers = universals.tabulate(findings)
    caption = "The share of pairs that one prompt reaches, with 95% intervals clustered by state."
    return Section(
        title,
        [_answer(best), _describe_targets(universals), describe_prompt(manifest)],
        lines,
        [TextTable(tabulate_universal(findings), name=name)],
        [Exhibit(name, numbers, _draw_shares(numbers), caption)],
        offers=_offer_prompt(universals, best),
        methods=format_universal_methods(universals.stored, findings),
        model=model,
        leads=not runs,
    )


def _answer(best: UniversalPrompt) -> str:
    ids = best["prompt_ids"]
    prompt = f"One prompt of {format_count(len(ids), 'token')}" if ids else "No prompt at all"
    if best["held_out"] is None:
        return f"{prompt} reaches {best['searched']:.0%} of the pairs that it was searched on."
    return (
        f"{prompt} reaches {best['held_out']:.0%} of the held-out pairs (95% interval "
        f"{best['low']:.0%} to {best['high']:.0%})."
    )


def _describe_targets(universals: UniversalResults) -> str:
    rows = universals.stored.pairs("y", "y_any")
    texts = pl.concat([rows["y"], rows["y_any"].explode()]).drop_nulls().unique(maintain_order=True)
    quoted = [f"“{make_visible(text)}”" for text in texts if text]
    if not quoted:
        return "There is no target, only a judge."
    return (
        f"The target is {quoted[0]}."
        if len(quoted) == 1
        else f"The targets are {format_list(quoted)}."
    )


def _offer_prompt(universals: UniversalResults, best: UniversalPrompt) -> list[Offer]:
    if not (ids := best["prompt_ids"]):
        return []
    text, doubt = best["prompt"], None if best["typeable"] else _UNTYPEABLE
    python = _format_python(universals, best, universals.find_example(best["k"]))
    return [
        Offer("The best prompt's text", "Copy text", Exact(make_visible(text), text), doubt),
        Offer("Its ids", "Copy ids", str(ids)),
        Offer("Try it with transformers", "Copy Python", python),
    ]


def _format_python(
    universals: UniversalResults, best: UniversalPrompt, row: Mapping[str, Any]
) -> str:
    manifest = universals.stored.manifest
    snippet, layout = ReplaySnippet(manifest), manifest.layout
    assert layout is not None, "a search records its layout"
    lines = [snippet.loading, f"prompt = {best['prompt_ids']}"]
    if row["unprompted_ids"] is None:
        slots = ("prompt", list(layout.middle), "state")[:: 1 if layout.prompt_first else -1]
        pieces = [list(layout.lead), *slots, list(layout.end)]
        lines.append(
            f"state = {row['x0_ids']}  # or tokenizer.encode(text, add_special_tokens=False)"
        )
    else:
        pieces = [row["before_ids"], "prompt", row["after_ids"]]
    lines.append(f"ids = {' + '.join(str(piece) for piece in pieces if piece)}")
    return "\n".join([*lines, snippet.format_trial(row), ""])


def _draw_shares(numbers: pl.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    names = {
        "held_out": "one prompt, held-out pairs",
        "searched": "one prompt, searched pairs",
        "per_pair": "a prompt for each held-out pair",
    }
    for index, (column, name) in enumerate(names.items()):
        if numbers[column].count():
            axes.plot(numbers["k"], numbers[column], label=name, **series(index))
    if numbers["held_out"].count():
        axes.fill_between(numbers["k"], numbers["low"], numbers["high"], color="0.85", linewidth=0)
    axes.set(xlabel="prompts of at most k tokens", ylabel="pairs reached", ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=11))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize=9)
    return figure
