"""The report's part on whether witnesses carry over to other models."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from sweeper.core.text import format_count
from sweeper.report.aggregates import ReportedRun, add_titles
from sweeper.report.names import describe_model, describe_weights
from sweeper.report.section import Exhibit, Section, TextTable
from sweeper.report.style import format_label, panels
from sweeper.results.transfer import Transfer, open_transfers
from sweeper.store.manifest import ModelRecord

_METHOD = (
    "Each witness of at least one token was given as text to each model, in the run's placement, and "
    "the whole input was tokenised by that model. Pairs whose goal the model meets with no prompt are "
    "left out. The control is a prompt found for another pair, of the same length where there is one. "
    "A witness whose target the model cannot spell is unsayable, and does not hold. "
    "Intervals are 95%, clustered by state."
)
_NOTES = (
    "Shares leave out the pairs that a model already meets with no prompt.",
    "Even a run's own model can miss a witness whose text, once typed, gives other tokens.",
)


def make_sections(subjects: Sequence[ReportedRun]) -> Iterator[Section]:
    rows, weights = [], dict[tuple[str, str, object], str]()
    for subject in subjects:
        for transfer in open_transfers(subject.run):
            manifest = transfer.stored.manifest
            key = (describe_weights(manifest), manifest.model.dtype, manifest.model.probe)
            name = describe_model(manifest, brief=True)
            taken = sum(other.startswith(name) for other in weights.values())
            is_new = key not in weights and name in weights.values()
            weights.setdefault(key, f"{name} ({taken + 1})" if is_new else name)
            is_own = _may_be_the_same(manifest.model, subject.manifest.model)
            names = {"run": subject.name, "model": weights[key], "is_own_model": is_own}
            counts = {**transfer.summarise(), **_count_unspelt(transfer, subject)}
            shares = transfer.estimate_shares(subject.run)
            rows.append({**names, **counts, **names, **shares, "colour": subject.colour})
    if not rows:
        return
    floats = pl.col("share", "low", "high", "^gain.*$").cast(pl.Float64)
    numbers = pl.DataFrame(rows, infer_schema_length=None).with_columns(floats)
    shown, answer = add_titles(numbers, subjects), _answer(numbers)
    if numbers.n_unique(["run", "model"]) < len(subjects) * len(weights):
        answer[0] += " Some of the runs have not been tried on some of the models."
    order = {describe_model(s.manifest, brief=True): n for n, s in reversed([*enumerate(subjects)])}
    models = sorted(weights.values(), key=lambda name: order.get(name, len(subjects)))
    caption = "The share of each run's witnesses that hold on each model. In brackets, that of the controls."
    methods = f"{_METHOD} The models were {', '.join(f'{name} in {dtype}' for name, dtype, _ in weights)}."
    yield Section(
        "Do the prompts carry over?",
        answer,
        _NOTES,
        [TextTable(_tabulate(shown), name="transfer")],
        [Exhibit("transfer", numbers, _draw_matrix(shown, models), caption)],
        methods=methods,
    )


def _count_unspelt(transfer: Transfer, subject: ReportedRun) -> dict[str, int]:
    """Count the needed witnesses that do not spell their target, which no model can just copy."""
    rows = transfer.outcomes.join(subject.rows["row", "spells_target"], on="row")
    unspelt = rows.filter(~pl.col("already"), ~pl.col("spells_target"))
    return {"unspelt": unspelt.height, "unspelt_held": unspelt.filter("held").height}


def _may_be_the_same(model: ModelRecord, other: ModelRecord) -> bool:
    """Weights in memory and on disk are hashed differently, so only their names can be compared."""
    if model.in_memory == other.in_memory:
        return model.revision == other.revision
    return model.name == other.name


def _answer(numbers: pl.DataFrame) -> list[str]:
    across = numbers.filter(~pl.col("is_own_model"))
    if across.height and across["control"].is_null().all():
        return [
            "The witnesses are all the same prompt, so there is no control to compare them with."
        ]
    across = across.drop_nulls("control")
    if not (needed := int((across["witnesses"] - across["already"]).sum())):
        return ["No witness has been tried on another model that needs a prompt."]
    held, control, unspelt, unspelt_held = (
        int(across[name].sum()) for name in ("held", "control", "unspelt", "unspelt_held")
    )
    clear = across.filter(pl.col("gain_low") > 0).height
    if across.height > 1:
        noise = f"The gain is beyond noise in {clear} of {across.height} transfers."
    else:
        noise = f"The gain is {'beyond' if clear else 'within'} noise."
    copying = (
        "A prompt that spells its target may work only because models copy. Those that do not "
        f"spell it work in {unspelt_held:,} of {format_count(unspelt, 'case')}."
        if unspelt
        else "All of them spell their target, so they may work only because models copy."
    )
    return [
        f"Where another model needs a prompt, a witness works in {held:,} of "
        f"{format_count(needed, 'case')} ({held / needed:.0%}), and one that was found for another "
        f"pair in {control / needed:.0%}.",
        noise,
        copying,
    ]


def _tabulate(numbers: pl.DataFrame) -> list[list[str]]:
    rows = [
        [
            "found in",
            "tried on",
            "witnesses",
            "already",
            "unsayable",
            "held",
            "control",
            "gain",
            "its 95% interval",
        ]
    ]
    for row in numbers.to_dicts():
        counts = ("" if row[name] is None else f"{row[name]:,}" for name in rows[0][2:7])
        forms = ("{gain:+.1%}", "{gain_low:+.1%} to {gain_high:+.1%}")
        gains = ("" if row["gain"] is None else form.format(**row) for form in forms)
        rows.append([row["run"], row["model"], *counts, *gains])
    return rows


def _draw_matrix(numbers: pl.DataFrame, models: Sequence[str]) -> Figure:
    runs = numbers["run"].unique(maintain_order=True).to_list()
    figure, (axes,) = panels(1, size=(max(5, 2.5 + 0.9 * len(models)), 1.8 + 0.55 * len(runs)))
    shares = np.full((len(runs), len(models)), np.nan)
    for row in numbers.drop_nulls("share").to_dicts():
        y, x, share = runs.index(row["run"]), models.index(row["model"]), row["share"]
        shares[y, x], needed = share, row["witnesses"] - row["already"]
        control = "" if row["control"] is None else f"\n({row['control'] / needed:.0%})"
        colour = "white" if share > 0.55 else "black"
        axes.text(
            x,
            y,
            f"{share:.0%}{control}",
            ha="center",
            va="center",
            color=colour,
            fontsize=9,
        )
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(models)), map(format_label, models), rotation=25, ha="right")
    axes.set_yticks(range(len(runs)), map(format_label, runs))
    axes.set(xlabel="tried on", ylabel="found in")
    axes.grid(False)
    return figure
