"""A job with its pairs, and what each of them will cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import polars as pl

from sweeper.config.job import Job
from sweeper.core.constraints import Pair
from sweeper.core.problem import Tokens
from sweeper.data.pair_frame import add_pair_ids, fixed_tokens, iter_pairs
from sweeper.data.targets import RankTask
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.planning.sampling import RANKED
from sweeper.search.verdict import replay_cost
from sweeper.store.columns import IDS, PAIR_COLUMNS


@dataclass(frozen=True)
class Plan:
    """A resolved job with the pairs that it will search."""

    resolved: ResolvedJob
    rows: pl.DataFrame
    """`row`, `source`, `PAIR_FIELDS` and the user's own columns. A target yet to be ranked is null."""
    states: list[int]
    """The numbers of states that the sample has had, the job's last."""
    warnings: Sequence[str] = field(default_factory=list)
    """What may not be as the user meant it."""
    dataset_commit: str | None = None
    """That of the hub's data set from which the states are sampled."""

    @property
    def ranks_targets(self) -> bool:
        return self.resolved.job.pairs.targets in RANKED

    @property
    def pair_count(self) -> int:
        return self.rows.height

    @property
    def fixed_tokens(self) -> pl.Series:
        constraints = self.resolved.constraints
        fixed = (
            fixed_tokens(len(constraints.layout))
            + constraints.goal.free_tokens
            + constraints.goal.then_stop
        )
        return self.rows.select(fixed).to_series()

    @property
    def replay_tokens(self) -> pl.Series:
        """What one verdict on each pair costs, without the prompt."""
        constraints, rows = self.resolved.constraints, self.rows
        listed = rows["y_any_ids"].is_not_null() | rows["choices_ids"].is_not_null()
        costs = self.fixed_tokens.cast(pl.Int64) * constraints.goal.count_passes(1)
        of_listed = [
            replay_cost(constraints.problem(pair), 0)
            for pair in iter_pairs(self.rows.filter(listed))
        ]
        return costs.scatter(listed.arg_true(), of_listed) if of_listed else costs

    def compute_caps(self, budget: int) -> pl.Series:
        """Compute the most model tokens that the budget gives each pair."""
        if (tries := self.resolved.ladder.tries) is None:
            return pl.repeat(budget, self.pair_count, eager=True)
        listed = pl.col("y_any_ids").list.eval(pl.element().list.len()).list.min()
        target = pl.coalesce(listed, pl.col("y_ids").list.len(), 1)
        goal = self.resolved.constraints.goal
        is_unsaid = pl.col("choices_ids").is_not_null() | bool(goal.avoid or goal.judge)
        target = pl.when(is_unsaid).then(1).otherwise(target)
        sizes = self.rows.select(fixed=self.fixed_tokens, target=target)
        known = sizes.unique()
        caps = [tries.cap_for(budget, fixed, target, fixed) for fixed, target in known.rows()]
        capped = known.with_columns(cap=pl.Series(caps))
        return sizes.join(capped, on=sizes.columns, maintain_order="left")["cap"]

    @property
    def longest_pair(self) -> int:
        return int(self.fixed_tokens.to_numpy().max())

    @property
    def first_pair(self) -> Pair:
        return next(iter_pairs(self.rows.head(1)))

    def make_rank_tasks(self) -> list[RankTask]:
        spec, unranked = self.resolved.job.pairs, self.rows.filter(pl.col("y_ids").is_null())
        inputs = dict.fromkeys(map(self._encode_unprompted, iter_pairs(unranked)))
        return [RankTask(ids, spec.per_state, spec.targets == "ranks") for ids in inputs]

    def pairs(self, ranked: Mapping[Tokens, list[int]]) -> pl.DataFrame:
        """Return the pairs as a new run stores them. `ranked` has the results of `make_rank_tasks`."""
        job, rows, cost = self.resolved.job, self.rows, pl.lit(0)
        if self.ranks_targets:
            targets = [
                list(pair.target)
                or [ranked[self._encode_unprompted(pair)][row % job.pairs.per_state]]
                for row, pair in zip(rows["row"], iter_pairs(rows), strict=True)
            ]
            rows = rows.with_columns(y_ids=pl.Series(targets, dtype=IDS))
            plain = pl.col("x0_ids").list.len() + len(self.resolved.constraints.layout)
            one_pass = pl.coalesce(pl.col("unprompted_ids").list.len(), plain)
            cost = pl.when(pl.col("state_id").is_first_distinct()).then(one_pass).otherwise(0)
        decode = self.resolved.vocabulary.decode_column
        rows = rows.with_columns(
            x0=pl.coalesce("x0", self._decode_states(rows["x0_ids"])), y=decode(rows["y_ids"])
        )
        for name in ("y_any", "choices"):
            lists = rows[f"{name}_ids"].to_list()
            spelled = (ids and self.resolved.vocabulary.decode_all(ids) for ids in lists)
            rows = rows.with_columns(pl.Series(name, spelled, PAIR_COLUMNS[name]))
        rows = add_pair_ids(rows, job.seed, is_judged=bool(self.resolved.judge))
        return rows.with_columns(setup_tokens=cost.cast(pl.Int64))

    def _decode_states(self, states: pl.Series) -> pl.Series:
        template = self.resolved.template
        if not template.vocabulary.adds_space:
            return template.vocabulary.decode_column(states)
        decode = lru_cache(1024)(template.decode_state)  # a state's rows lie together
        return pl.Series([decode(tuple(ids)) for ids in states], dtype=pl.String)

    def _encode_unprompted(self, pair: Pair) -> Tokens:
        return self.resolved.constraints.frame(pair).unprompted


def describe_targets(job: Job) -> str:
    """Say how the targets are chosen, which the rows do not show before they are ranked."""
    spec = job.pairs
    return f"{spec.targets}, {spec.per_state} a state" if spec.targets in RANKED else "as given"
