"""A job's pairs, checked against its setting."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.job.config import Job
from sweeper.pairs.corpus import sample_corpus
from sweeper.pairs.files import read_pairs_file
from sweeper.pairs.frame import digest_of, identify, sample_rows
from sweeper.pairs.targets import RankTask, with_ranked_targets, with_uniform_targets
from sweeper.planning.setting import Setting, make_setting


@dataclass(frozen=True)
class Plan:
    setting: Setting
    rows: pl.DataFrame
    """x0_ids, y_ids and source. Where targets are ranked, one row a state, and y_ids a stand-in."""

    @property
    def ranks_targets(self) -> bool:
        return self.setting.job.pairs.targets in ("top", "ranks")

    @property
    def pair_count(self) -> int:
        job = self.setting.job
        count = self.rows.height * (job.pairs.per_state if self.ranks_targets else 1)
        return min(count, job.limit or count)

    @property
    def pair_tokens(self) -> pl.Series:
        return self.rows["x0_ids"].list.len() + self.rows["y_ids"].list.len()

    @property
    def longest_pair(self) -> int:
        return int(self.pair_tokens.to_numpy().max())

    def identity(self, stored: Mapping[str, Any] | None) -> dict[str, Any]:
        pairs = f"{self.pair_count:,} rows with hash {digest_of(self.rows)}"
        spec = self.setting.job.pairs
        targets = f"{spec.targets}, {spec.per_state} a state" if self.ranks_targets else "as given"
        return {**self.setting.identity(stored), "pairs": pairs, "targets": targets}

    def rank_tasks(self) -> list[RankTask]:
        spec = self.setting.job.pairs
        states = dict.fromkeys(
            map(tuple, self.rows["x0_ids"].to_list() if self.ranks_targets else ())
        )
        return [RankTask(state, spec.per_state, spec.targets == "ranks") for state in states]

    def pairs(self, ranked: Mapping[Tokens, tuple[list[int], int]]) -> pl.DataFrame:
        """The pairs as they are stored. `ranked` has the results of `rank_tasks`."""
        job, rows, cost = self.setting.job, self.rows, pl.lit(0, dtype=pl.Int64)
        if self.ranks_targets:
            rows = with_ranked_targets(rows, ranked).with_row_index("row")
            rows = sample_rows(rows, job.limit, job.seed)
            # A state's first row carries the cost of ranking, and the very first that of any
            # state which the limit left out.
            spent = {state: tokens for state, (_, tokens) in ranked.items()}
            costs = [spent.pop(tuple(state), 0) for state in rows["x0_ids"].to_list()]
            costs[0] += sum(spent.values())
            cost = pl.lit(pl.Series(costs, dtype=pl.Int64))
        decode = self.setting.vocabulary.decode_column
        return identify(rows, job.seed).with_columns(
            x0=decode(rows["x0_ids"]), y=decode(rows["y_ids"]), setup_tokens=cost
        )


def make_plan(job: Job, stored: Mapping[str, Any] | None = None) -> Plan:
    setting, spec, table = make_setting(job, stored), job.pairs, None
    if spec.file is not None:
        rows, table = read_pairs_file(Path(spec.file).expanduser(), setting.vocabulary)
        rows = rows.with_columns(source=pl.lit(None, dtype=pl.String))
    else:
        rows = sample_corpus(spec, setting.vocabulary, job.seed)
    if spec.per_state > len(setting.vocabulary.ids):
        raise InputError(
            f"pairs.per_state is more than the {len(setting.vocabulary.ids)} tokens there are."
        )
    if spec.targets == "uniform":
        rows = with_uniform_targets(rows, spec.per_state, setting.vocabulary.ids, job.seed)
    plan = Plan(setting, rows)
    if not plan.ranks_targets:
        plan = Plan(setting, sample_rows(rows.with_row_index("row"), job.limit, job.seed))
    sizes = plan.pair_tokens
    if refused := [size for size in sizes.unique() if setting.objection(size)]:
        first = sizes.is_in(refused).arg_true()[0]
        problem = str(setting.objection(sizes[first]))
        if table is not None:
            raise table.error(plan.rows["row"][first], problem)
        raise InputError(f"The pair at {plan.rows['source'][first]}: {problem}.")
    return plan
