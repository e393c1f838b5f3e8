"""A job's pairs, checked against its setting."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.job.config import Job
from sweeper.pairs.corpus import sample_corpus
from sweeper.pairs.files import read_pairs_file
from sweeper.pairs.frame import identify, sample_rows
from sweeper.pairs.tables import Table
from sweeper.pairs.targets import (
    RankTask,
    with_ranked_targets,
    with_room_for_targets,
    with_uniform_targets,
)
from sweeper.planning.setting import Setting, make_setting
from sweeper.store.manifest import Manifest
from sweeper.store.stored import StoredRun

_RANKED = ("top", "ranks")


@dataclass(frozen=True)
class Plan:
    setting: Setting
    rows: pl.DataFrame
    """row, x0_ids, y_ids and source. A target that the model has yet to rank is null."""
    states: list[int]
    """The numbers of states that the sample has had, the job's last."""

    @property
    def ranks_targets(self) -> bool:
        return self.setting.job.pairs.targets in _RANKED

    @property
    def pair_count(self) -> int:
        return self.rows.height

    @property
    def pair_tokens(self) -> pl.Series:
        return self.rows["x0_ids"].list.len() + self.rows["y_ids"].list.len().fill_null(1)

    @property
    def longest_pair(self) -> int:
        return int(self.pair_tokens.to_numpy().max())

    def ranking(self) -> list[RankTask]:
        spec, unranked = self.setting.job.pairs, self.rows.filter(pl.col("y_ids").is_null())
        states = dict.fromkeys(map(tuple, unranked["x0_ids"].to_list()))
        return [RankTask(state, spec.per_state, spec.targets == "ranks") for state in states]

    def pairs(self, ranked: Mapping[Tokens, list[int]]) -> pl.DataFrame:
        """The pairs as a new run stores them. `ranked` has the results of `ranking`."""
        job, rows, cost = self.setting.job, self.rows, pl.lit(0)
        if self.ranks_targets:
            rows = with_ranked_targets(rows, job.pairs.per_state, ranked)
            one_pass = len(self.setting.rules.layout) + pl.col("x0_ids").list.len()
            cost = pl.when(pl.col("state_id").is_first_distinct()).then(one_pass).otherwise(0)
        decode = self.setting.vocabulary.decode_column
        return identify(rows, job.seed).with_columns(
            x0=decode(rows["x0_ids"]), y=decode(rows["y_ids"]), setup_tokens=cost.cast(pl.Int64)
        )


def targets_of(job: Job) -> str:
    """For the identity: what the rows alone do not show, before they are ranked."""
    spec = job.pairs
    return f"{spec.targets}, {spec.per_state} a state" if spec.targets in _RANKED else "as given"


def make_plan(job: Job) -> Plan:
    return plan_from_source(make_setting(job))


def plan_from_source(setting: Setting, stored: Manifest | None = None) -> Plan:
    """`stored` is the manifest of the run to be resumed, whose sample of states is then added to."""
    job, spec, table = setting.job, setting.job.pairs, None
    same_lengths = stored and tuple(stored["job"]["pairs"]["lengths"]) == spec.lengths
    earlier = [n for n in stored["states"] if n < spec.states] if stored and same_lengths else []
    if spec.file is not None:
        rows, table = read_pairs_file(Path(spec.file).expanduser(), setting.vocabulary)
        rows = rows.with_columns(source=pl.lit(None, dtype=pl.String))
    else:
        rows = sample_corpus(spec, setting.vocabulary, job.seed, earlier)
    if spec.per_state > len(setting.vocabulary.ids):
        raise InputError(
            f"pairs.per_state is more than the {len(setting.vocabulary.ids)} tokens there are."
        )
    if spec.targets == "uniform":
        rows = with_uniform_targets(rows, spec.per_state, setting.vocabulary.ids, job.seed)
    elif spec.targets in _RANKED:
        rows = with_room_for_targets(rows, spec.per_state)
    rows = sample_rows(rows.with_row_index("row"), job.limit, job.seed)
    return _checked(Plan(setting, rows, [*earlier, spec.states]), table)


def plan_from_folder(setting: Setting, run: StoredRun) -> Plan:
    rows = run.pairs("row", "x0_ids", "y_ids", "source")
    return _checked(Plan(setting, rows, run.manifest["states"]), None)


def _checked(plan: Plan, table: Table | None) -> Plan:
    sizes, objection = plan.pair_tokens, plan.setting.objection
    if refused := [size for size in sizes.unique() if objection(size)]:
        first = sizes.is_in(refused).arg_true()[0]
        problem, (row, source) = str(objection(sizes[first])), plan.rows["row", "source"].row(first)
        if table is not None:
            raise table.error(row, problem)
        raise InputError(f"The pair at {source or f'row {row} of the export'}: {problem}.")
    return plan
