"""Measures a study's runs: reach, mean k and cost, for each run and over seeds."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from sweeper.config.record import read_job
from sweeper.core.privacy import redact
from sweeper.report.names import is_folder, number_namesakes
from sweeper.results.audit import AuditFindings
from sweeper.results.curves import curve
from sweeper.results.run import RunResults
from sweeper.results.study import Study, make_labels
from sweeper.store.study import StudyMember


def summarise_runs(study: Study, lengths: Sequence[int], longest: int) -> pl.DataFrame:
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


def keep_shared_seeds(finished: pl.DataFrame, others: Sequence[str]) -> pl.DataFrame:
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
        "pairs_audited": status["audit"] and status["audit"]["sampled"],
        **{
            f"mean_k_audited{end}": _sum_audited_curve(status["audit"], column, longest)
            for end, column in (("", "audited"), ("_low", "low"), ("_high", "high"))
        },
    }


def _sum_audited_curve(audit: AuditFindings | None, column: str, longest: int) -> float | None:
    """Mean k is the area under ε."""
    if audit is None:
        return None
    left = dict(pl.DataFrame(audit["curve"])["k", column].rows())
    return float(sum(left[max(tried for tried in left if tried <= k)] for k in range(longest + 1)))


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


def list_measures(lengths: Sequence[int]) -> dict[str, tuple[str, str]]:
    """List the columns that are compared, each with its heading and its format."""
    reach = {f"reach_{k}": (f"reach at k ≤ {k}", ".1%") for k in lengths}
    return {**reach, "mean_k": ("mean k", ".2f"), "mean_bits": ("mean bits", ".1f")}


def average_over_seeds(
    study: Study, runs: pl.DataFrame, others: Sequence[str], lengths: Sequence[int]
) -> pl.DataFrame:
    """Compute each setting's mean and standard deviation over its seeds, and reach's interval."""
    measures, settings = pl.col(list(list_measures(lengths))), []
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
