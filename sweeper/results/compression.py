"""How well a model knows texts by heart: each text's tokens over those of its shortest prompt."""

from typing import Any

import numpy as np
import polars as pl
from scipy.stats import sem, t

from sweeper.job.record import asks_for_texts
from sweeper.results.curves import share_interval
from sweeper.results.run import Run
from sweeper.store.columns import digest
from sweeper.store.folder import open_folder
from sweeper.store.manifest import read_manifest

RATIO = pl.col("compression").fill_null(0.0)
"""A ratio is a lower bound, and all that is known of a miss is 0."""


def measures_compression(run: Run) -> bool:
    """Where a row lists several texts, there is no one length to divide."""
    return asks_for_texts(run.manifest) and not run.pairs()["y_any_ids"].count()


def control_lengths(run: Run) -> list[int]:
    """Evenly spread over those of the run's texts."""
    if run.manifest["kind"] != "sweep" or not measures_compression(run):
        return []
    lengths = run.pairs()["y_ids"].list.len().sort()
    count = min(run.manifest["job"]["controls"], len(lengths))
    return [lengths[(2 * place + 1) * len(lengths) // (2 * count)] for place in range(count)]


def controls_location(run: Run) -> str:
    """More texts or budget call for other controls."""
    name = digest(f"{control_lengths(run)}{run.manifest['budgets']}".encode())
    return f"{run.location}/controls/{name}"


def control_rows(run: Run) -> pl.DataFrame | None:
    """The finished controls, if they have been started."""
    if read_manifest(open_folder(location := controls_location(run))) is None:
        return None
    return Run(location).results().filter("in_curve", pl.col("status") != "failed")


def mean_with_interval(values: pl.Series) -> dict[str, Any]:
    """By Student's t, at 95%. One value has no interval."""
    array = values.to_numpy()
    mean = float(np.mean(array))
    half = float(t.ppf(0.975, len(array) - 1) * sem(array)) if len(array) > 1 else None
    ends = (None, None) if half is None else (mean - half, mean + half)
    return dict(zip(("mean", "low", "high"), (mean, *ends), strict=True))


def compression_in_words(run: Run, rows: pl.DataFrame) -> list[str]:
    """`rows` are those of the run's curve."""
    if not measures_compression(run) or rows.is_empty():
        return []
    ratios = rows.select(RATIO).to_series()
    by_text = rows.group_by("state_id").agg(above=(RATIO > 1).sum(), rows=pl.len())
    share, low, high = share_interval(by_text["above"], by_text["rows"])
    lines = [
        f"{(ratios > 1).sum():,} of {rows.height:,} texts compress, having a prompt shorter than "
        f"themselves: {share:.1%} (95% interval {low:.1%} to {high:.1%}).",
        f"The mean compression ratio is {mean_with_interval(ratios)['mean']:.2f}. Each ratio is a lower "
        f"bound, and the {rows['k'].null_count():,} text(s) with no prompt found count as 0.",
    ]
    if wanted := len(control_lengths(run)):
        controls = control_rows(run)
        if controls is not None and controls.height:
            ratios = controls.select(RATIO).to_series()
            lines.append(
                f"{(ratios > 1).sum()} of {controls.height} controls of random tokens compress. Their "
                f"mean ratio is {mean_with_interval(ratios)['mean']:.2f}. They cost "
                f"{controls['model_tokens'].sum():,} model tokens, on top of the run's."
            )
        if left := wanted - (0 if controls is None else controls.height):
            lines.append(
                f"{left} of {wanted} controls are not finished; 'sweeper run' resumes them."
            )
    return lines
