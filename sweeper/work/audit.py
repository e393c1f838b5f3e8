"""An audit as a sweep of its own, on a sample of a run's pairs, in a folder inside the run's."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.job.config import LONGEST_FAST_K
from sweeper.job.record import job_of, stored_identity
from sweeper.planning.setting import Setting, make_setting
from sweeper.results.audit import DIRECTORY, draw, findings, fingerprint
from sweeper.results.run import Run, stored_of
from sweeper.search.fast import FastLadder
from sweeper.store.destination import Destination
from sweeper.store.manifest import DifferentJob
from sweeper.work.inner import InnerSweep

_SCAN_SHARE = 0.5  # of a pair's budget
_OWN_KEYS = ("strategy", "seed", "max_k", "tries", "targets")


class Audit:
    """Making one does every check and changes nothing."""

    def __init__(self, run: Run, sample: int, factor: float, hardware: Mapping[str, Any]) -> None:
        if not 1 <= factor < 1e9:
            raise InputError(
                f"--factor multiplies the budget, and should be 1 or more; got {factor:g}."
            )
        self._run, self._rows = run, _finished_rows(run)
        drawn = draw(self._rows, sample, run.manifest["job"]["seed"])["row"]
        order = pl.col("order").rank("dense") - 1
        pairs = (
            stored_of(run)
            .pairs()
            .filter(pl.col("row").is_in(drawn.implode()))
            .with_columns(order=order, place=order, growth=pl.lit(0, pl.UInt32), setup_tokens=0)
            .cast({"setup_tokens": pl.Int64})
        )
        name = f"{len(drawn)}x{factor:g}-{fingerprint(run, self._rows)}"
        self.out = f"{run.location}/{DIRECTORY}/{name}"
        setting = _setting(run, factor, {**hardware, "out": self.out})
        own = {"identity": setting.identity(run.manifest), "audit": {"factor": factor}}
        self.sweep = InnerSweep(setting, pairs, Destination(self.out, "audit"), own)

    def result(self) -> dict[str, Any]:
        audit = Run(self.out) if self.sweep.pairs.height else None
        return findings(self._rows, self._run.curve()["k"].to_list(), audit)


def _finished_rows(run: Run) -> pl.DataFrame:
    if run.manifest["kind"] == "import":
        raise InputError(
            f"{run.location} was imported, and has no model or budget to search with again. "
            "Give its table to 'sweeper run --pairs', and compare the two in a report."
        )
    if run.manifest["kind"] == "audit":
        raise InputError(f"{run.location} is an audit. Name the run that holds it.")
    rows = run.results()
    if pending := rows.filter(status="pending").height:
        raise InputError(
            f"{run.location} has {pending:,} pairs pending. Finish it first: sweeper run {run.location}"
        )
    return rows


def _setting(run: Run, factor: float, overrides: Mapping[str, Any]) -> Setting:
    """Whatever the run's ladder was, `fast` is the search that finds most for its tokens."""
    manifest = stored_of(run).manifest
    own = {"strategy": "fast", "ladder": None, "seed": manifest["job"]["seed"] + 1}
    longest = {"max_k": min(max(manifest["lengths"]), LONGEST_FAST_K), "retry_failed": True}
    setting = make_setting(job_of(manifest, {**own, **longest, **overrides}), manifest)
    theirs = stored_identity(manifest)
    try:
        setting.check_resumes(stored_of(run), **{key: theirs.get(key) for key in _OWN_KEYS})
    except DifferentJob as error:
        raise InputError(f"This would not audit {run.location}: {error.difference}.") from None
    if changed := sorted({*own, *longest, "budget"} & {*overrides}):
        raise InputError(f"An audit sets '{changed[0]}' itself. For more effort, raise --factor.")
    assert isinstance(setting.ladder, FastLadder) and setting.budget is not None
    tries = setting.ladder.tries and setting.ladder.tries.times(factor)
    ladder = replace(setting.ladder, tries=tries, scan_share=_SCAN_SHARE)
    return replace(setting, ladder=ladder, budget=math.ceil(setting.budget * factor))
