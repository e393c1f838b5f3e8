"""Texts of random tokens, searched as a run's own texts were. None of them should compress."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from sweeper.planning.plan import Plan, plan_of_one
from sweeper.planning.setting import Setting
from sweeper.results.compression import control_lengths, controls_location
from sweeper.results.run import Run
from sweeper.store.destination import Destination
from sweeper.work.inner import InnerSweep


def controls_for(run: Run, setting: Setting) -> InnerSweep | None:
    if not (lengths := control_lengths(run)):
        return None
    own = {key: run.manifest[key] for key in ("identity", "budgets")}
    pairs = random_texts(setting, lengths).pairs({})
    return InnerSweep(setting, pairs, Destination(controls_location(run), "controls"), own)


def random_texts(setting: Setting, lengths: Sequence[int]) -> Plan:
    rng, vocabulary = np.random.default_rng([setting.job.seed, 2]), setting.vocabulary
    tokens = np.setdiff1d(vocabulary.ids, [*vocabulary.special, *setting.rules.goal.stop_ids])
    plans = [plan_of_one(setting, "", rng.choice(tokens, length).tolist()) for length in lengths]
    rows = pl.concat(plan.rows for plan in plans).drop("row").with_row_index("row")
    return replace(plans[0], rows=rows)
