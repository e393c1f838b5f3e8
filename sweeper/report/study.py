"""The report's part on a study: a row for each run, the spread over seeds, and plots."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter

from sweeper.config.record import read_job
from sweeper.core.errors import InputError
from sweeper.core.privacy import redact
from sweeper.core.text import format_count, make_visible
from sweeper.report import ranking
from sweeper.report.methods import name_product
from sweeper.report.names import is_folder, number_namesakes
from sweeper.report.section import Cells, Exhibit, Section, TextTable
from sweeper.report.style import format_label, panels, series
from sweeper.report.wording import redact_error
from sweeper.results.audit import AuditFindings
from sweeper.results.curves import curve
from sweeper.results.paired import ComparedRun
from sweeper.results.run import RunResults
from sweeper.results.study import Study, make_labels
from sweeper.store.study import StudyMember

_USUAL_LENGTHS = (1, 2, 4)
_OVER_SEEDS = (
    "Over seeds, a cell has the mean, ± the standard deviation if the seeds differ, and in brackets "
    "the 95% interval of reach over the pairs of all the seeds."
)
_NOTES = (
    "Reach is the share of pairs with a known prompt of at most k tokens.",
    "Bits are k times log2 of the number of tokens that a prompt may hold, so that tokenizers of "
    "different sizes can be compared.",
)


def make_section(study: Study, lengths: Sequence[int] = ()) -> Section:
    """Make the report's part on a study. `lengths` are the k at which reach is shown."""
    problems = [
        f"{redact(member.name)}: {redact_error(study.find_error(member) or 'not started yet.')}"
        for member in study.members
        if study.find_error(member) or member.name not in study.runs
    ]
    if not study.runs:
        return Section("The study", ["No run has started yet."], problems, leads=True)
    longest = [max(run.stored.manifest.lengths) for run in study.runs.values()]
    if lengths and max(lengths) > max(longest):
        raise InputError(f"--k {max(lengths)} is too long: no run tried more than {max(longest)}.")
    lengths = sorted({*lengths} or {min(k, *longest) for k in (*_USUAL_LENGTHS, *longest)})
    runs = _summarise_runs(study, lengths, min(longest))
    others = [key for key in study.varied if key != "seed"]
    tables = [TextTable(_tabulate_runs(runs, study.varied, lengths), "Each run", "study")]
    exhibits = [Exhibit("study", runs.drop("folder"))]
    notes = [
        *_NOTES,
        f"In mean k, a pair with no prompt of at most {format_count(min(longest), 'token')}, "
        "the most that every run "
        f"allows, counts as {min(longest) + 1}.",
    ]
    # An unfinished run has fewer pairs, and would blur what was varied.
    compared = finished = runs.filter("finished")
    if left := runs.height - finished.height:
        problems.append(
            f"No mean, plot or comparison counts {format_count(left, 'unfinished run')}."
        )
    if "seed" in study.varied:
        compared = _keep_shared_seeds(finished, others)
        if unmatched := finished.join(compared, on="folder", how="anti")["seed"].to_list():
            problems.append(
                f"The means and plots leave out seed {', '.join(sorted(set(unmatched)))}, which not "
                "every setting has finished: they would be over different pairs."
            )
        if compared.height:
            spread = _average_over_seeds(study, compared, others, lengths)
            tables.append(
                TextTable(
                    _tabulate_spread(spread, others, lengths), "Over seeds", "study_over_seeds"
                )
            )
            exhibits.append(Exhibit("study_over_seeds", spread))
            notes.append(_OVER_SEEDS)
    if compared.height:
        exhibits += [
            _plot(study, compared.drop("folder"), key, lengths) for key in others or ["seed"]
        ]
    answer, settings = (
        ["Fewer than two settings are finished, so there is no order yet."],
        _group_runs(study, compared),
    )
    if len(settings) > 1:
        order = ranking.Ranking(settings, min(longest))
        means, comparisons = order.measure()
        answer = ranking.format_answer(means, comparisons)
        tables.insert(
            0,
            TextTable(
                ranking.tabulate_comparisons(comparisons), "Each two settings", "study_comparisons"
            ),
        )
        exhibits = [order.make_exhibit(), Exhibit("study_comparisons", comparisons), *exhibits]
    answer += ["Some runs are missing from this: see the notes under the tables."] * bool(problems)
    product = name_product(next(iter(study.runs.values())).stored.manifest)
    methods = (
        f"With {product}, we made {format_count(len(study.members), 'run')}, one for each combination "
        f"of {' and '.join(study.varied)}. {notes[2]} {ranking.METHOD}"
    )
    lines = [*problems, *notes]
    return Section(
        "The study",
        answer,
        lines,
        tables,
        exhibits,
        methods=methods,
        leads=True,
        varied=study.varied,
    )


def _group_runs(study: Study, runs: pl.DataFrame) -> dict[str, list[ComparedRun]]:
    """Group the runs that differ only in their seed, unless nothing else is varied."""
    keys, settings = (
        [key for key in study.varied if key != "seed"] or ["seed"],
        dict[str, list[ComparedRun]](),
    )
    for row in runs.filter(pl.col("pair_count") > 0).to_dicts():
        name = ", ".join(row[key] if key == "model" else f"{key} = {row[key]}" for key in keys)
        settings.setdefault(make_visible(name, spaces=False), []).append(
            ComparedRun(study.runs[row["folder"]])
        )
    return settings


def _summarise_runs(study: Study, lengths: Sequence[int], longest: int) -> pl.DataFrame:
    labels = {key: _label_members(study, key) for key in study.varied}
    rows = [
        {
            "folder": member.name,
            "run": redact(member.name),
            **{key: texts[place] for key, texts in labels.items()},
            **_measure_run(member, run, lengths, longest),
        }
        for place, member in enumerate(study.members)
        if (run := study.runs.get(member.name))
    ]
    floats = [name for name in rows[0] if name.startswith(("reach_", "mean_", "spells_"))]
    return pl.DataFrame(rows, infer_schema_length=None).cast(dict.fromkeys(floats, pl.Float64))


def _label_members(study: Study, key: str) -> list[str]:
    """Label each member's value of a varied key."""
    values = [member.values[key] for member in study.members]
    labels = make_labels(values)
    # Two paths can end in the same name, which is all that is shown. They must not be averaged.
    namesakes: dict[str, list[int]] = {}
    for place, (member, value) in enumerate(zip(study.members, values, strict=True)):
        if key == "ladder" or (isinstance(value, str) and is_folder(value)):
            namesakes.setdefault(repr(member.values | {key: labels[place]}), []).append(place)
    for places in namesakes.values():
        numbered = number_namesakes([labels[place] for place in places])
        for place, text in zip(places, numbered, strict=True):
            labels[place] = text
    return labels


def _keep_shared_seeds(finished: pl.DataFrame, others: Sequence[str]) -> pl.DataFrame:
    """Keep the runs of the seeds that every setting has finished, as a seed also draws the pairs."""
    settings = finished.n_unique(others) if others else 1
    return finished.filter(pl.len().over("seed") == settings)


def _measure_run(
    member: StudyMember, run: RunResults, lengths: Sequence[int], longest: int
) -> dict[str, Any]:
    """Measure a run's reach, mean k and cost.

    `longest` is the same for all runs, or a miss would cost less where `max_k` is smaller.
    """
    status, rows = run.status(), run.select_curve_rows("k", "spells_target")
    k = pl.col("k").fill_null(longest + 1).clip(upper_bound=longest + 1)
    means = rows.select(
        mean_k=k.mean(),
        mean_bits=k.mean() * pl.lit(run.stored.manifest.alphabet, pl.Float64).log(2),
        spells_target=pl.col("spells_target").filter(pl.col("k") > 0).mean(),
    )
    return {
        "parameters": run.stored.manifest.model.parameters,
        "finished": not status["pending"] and not _is_outdated(member, run, status["failed"]),
        "pair_count": rows.height,
        **_compute_reach([run], lengths),
        **means.row(0, named=True),
        "model_tokens": status["model_tokens"],
        "mean_k_audited": _estimate_audited_mean(status["audit"], longest),
    }


def _estimate_audited_mean(audit: AuditFindings | None, longest: int) -> float | None:
    """Mean k is the area under ε."""
    if audit is None:
        return None
    left = {point["k"]: point["audited"] for point in audit["curve"]}
    return sum(left[max(tried for tried in left if tried <= k)] for k in range(longest + 1))


def _is_outdated(member: StudyMember, run: RunResults, failed_pairs: int) -> bool:
    """Whether the folder still holds what an earlier version of the study asked for."""
    job = read_job(run.stored.manifest)
    asked, stored = (
        (member.job["pairs"]["states"], member.job["limit"]),
        (job.pairs.states, job.limit),
    )
    was_refused = member.error is not None and not failed_pairs
    return was_refused or asked != stored


def _compute_reach(runs: Sequence[RunResults], lengths: Sequence[int]) -> dict[str, float | None]:
    """Compute reach at each length, with its interval, over the pairs of all these runs."""
    rows = pl.concat(run.select_curve_rows("state_id", "k", "status") for run in runs)
    longest = min(max(run.stored.manifest.lengths) for run in runs)
    allowed = [k for k in lengths if k <= longest]
    points = {point["k"]: point for point in curve(rows, allowed).to_dicts()}
    ends = {"": "epsilon", "_low": "high", "_high": "low"}
    return {
        f"reach_{k}{end}": 1 - points[k][name] if k in points else None
        for k in lengths
        for end, name in ends.items()
    }


def _list_measures(lengths: Sequence[int]) -> dict[str, tuple[str, str]]:
    """List the columns that are compared, each with its heading and its format."""
    reach = {f"reach_{k}": (f"reach at k ≤ {k}", ".1%") for k in lengths}
    return {**reach, "mean_k": ("mean k", ".2f"), "mean_bits": ("mean bits", ".1f")}


def _format_cell(value: Any, form: str) -> str:
    return "" if value is None else make_visible(format(value, form), spaces=False)


def _tabulate_runs(runs: pl.DataFrame, varied: Sequence[str], lengths: Sequence[int]) -> Cells:
    columns = {
        **{key: (key, "") for key in varied},
        "pair_count": ("pairs", ","),
        **_list_measures(lengths),
        **({"mean_k_audited": ("audited mean k", ".2f")} if runs["mean_k_audited"].count() else {}),
        "spells_target": ("spell the target", ".0%"),
        "model_tokens": ("model tokens", ","),
    }
    rows = [
        [_format_cell(row[name], form) for name, (_, form) in columns.items()]
        for row in runs.to_dicts()
    ]
    return [[heading for heading, _ in columns.values()], *rows]


def _average_over_seeds(
    study: Study, runs: pl.DataFrame, others: Sequence[str], lengths: Sequence[int]
) -> pl.DataFrame:
    """Compute each setting's mean and standard deviation over its seeds, and reach's interval."""
    measures, settings = pl.col(list(_list_measures(lengths))), []
    for seeds in runs.partition_by(others) if others else [runs]:
        reach = _compute_reach([study.runs[name] for name in seeds["folder"]], lengths)
        settings.append(
            seeds.select(
                *(pl.first(key) for key in others),
                pl.len().alias("seeds"),
                measures.mean(),
                measures.std().name.suffix("_sd"),
                *(
                    pl.lit(end, pl.Float64).alias(name)
                    for name, end in reach.items()
                    if name.endswith(("_low", "_high"))
                ),
            )
        )
    return pl.concat(settings)


def _tabulate_spread(spread: pl.DataFrame, others: Sequence[str], lengths: Sequence[int]) -> Cells:
    def cells(row: dict[str, Any]) -> Iterator[str]:
        yield from (_format_cell(row[key], "") for key in (*others, "seeds"))
        for name, (_, form) in _list_measures(lengths).items():
            mean, deviation, low, high = (
                _format_cell(row.get(name + end), form) for end in ("", "_sd", "_low", "_high")
            )
            # A deviation of nothing would read as certainty.
            is_shown = deviation not in ("", _format_cell(0, form))
            yield mean + f" ± {deviation}" * is_shown + f" ({low} to {high})" * bool(low)

    headings = [heading for heading, _ in _list_measures(lengths).values()]
    header = [*others, "seeds", *headings]
    return [header, *(list(cells(row)) for row in spread.to_dicts())]


def _plot(study: Study, runs: pl.DataFrame, key: str, lengths: Sequence[int]) -> Exhibit:
    """Plot the runs against model size where that tells them apart, and else against the values."""
    values = runs[key].unique(maintain_order=True).to_list()
    is_size = key == "model" and runs["parameters"].drop_nulls().n_unique() == len(values) > 1
    x = pl.col("parameters") if is_size else pl.col(key).replace_strict(values, range(len(values)))
    rest = [other for other in study.varied if other not in (key, "seed")]
    named = (pl.lit(f"{other}: ") + pl.col(other) for other in rest)
    placed = runs.with_columns(
        x=x, line=pl.concat_str(named, separator=", ") if rest else pl.lit("")
    )
    figure = _draw(placed, lengths)
    for axes in figure.axes:
        if is_size:
            axes.set(xscale="log", xlabel="parameters")
            axes.set_xticks(
                sizes := placed["x"].unique(), map(EngFormatter(places=0, sep=""), sizes)
            )
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            is_crowded = sum(map(len, values)) > 24
            tilt: dict[str, Any] = {"rotation": 25, "ha": "right"} if is_crowded else {}
            axes.set_xticks(range(len(values)), map(format_label, values), **tilt)
            axes.set(xlabel=key, xlim=(-0.4, len(values) - 0.6))
    caption = (
        f"Reach and mean k against {'model size' if is_size else key}. Each point is a run, with "
        "the 95% interval of its reach; a line joins the means over seeds."
    )
    return Exhibit(f"study_by_{key.replace('.', '_')}", runs, figure, caption)


def _draw(placed: pl.DataFrame, lengths: Sequence[int]) -> Figure:
    shown = {name: form for name, form in _list_measures(lengths).items() if name != "mean_bits"}
    figure, panes = panels(
        len(shown), size=(3.2, 3.0), across=2 if len(shown) == 4 else 3, share="x"
    )
    lines = placed.partition_by("line")
    for axes, (name, (heading, _)) in zip(panes, shown.items(), strict=True):
        for index, line in enumerate(lines):
            points, style = line.drop_nulls(name), series(index)
            means = points.group_by("x").agg(pl.mean(name)).sort("x")
            axes.plot(means["x"], means[name], **{**style, "marker": ""})
            axes.plot(
                points["x"],
                points[name],
                label=format_label(line["line"][0]),
                **{**style, "linestyle": ""},
            )
            if name != "mean_k":
                ends = (points[f"{name}_low"], points[f"{name}_high"])
                axes.vlines(points["x"], *ends, style["color"], linewidth=0.7, alpha=0.6)
        axes.set_title(heading, fontsize=10)
        if name == "mean_k":
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        else:
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    if lines[1:]:
        handles = panes[-1].get_legend_handles_labels()
        figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return figure
