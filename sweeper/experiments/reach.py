"""The search for one pair, which stores nothing."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sweeper.core.constraints import Pair
from sweeper.core.spelling import spells
from sweeper.core.task import Task
from sweeper.execution.stage import RoundsStage, Stage
from sweeper.experiments.base import Experiment
from sweeper.planning.plan import Plan
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.search.climb import ClimbTask
from sweeper.search.interface import Attempt
from sweeper.search.ladders import decide, shortest_witness


@dataclass(frozen=True, kw_only=True)
class Reach:
    """What was found for one pair. The fields mean what the export's columns of the same names do."""

    x0: str
    y: str
    x0_ids: list[int]
    y_ids: list[int]
    status: str
    base_loss: float | None
    base_rank: int | None
    model_tokens: int
    k: int | None = None
    prompt_ids: list[int] | None = None
    prompt: str | None = None
    method: str | None = None
    loss: float | None = None
    margin: float | None = None
    verified: bool = False
    contains_target: bool | None = None
    typeable: bool | None = None
    y_any: list[str] | None = None
    input_ids: list[int] | None = None
    probability: float | None = None
    said_ids: list[int] | None = None
    said: str | None = None
    nearest_prompt_ids: list[int] | None = None
    nearest_prompt: str | None = None
    nearest_margin: float | None = None
    nearest_matched: int | None = None
    goal: str = ""
    """What counted as reached, in words."""
    spells_target: bool | None = None
    compression: float | None = None
    nearest_typeable: bool | None = None


class ReachExperiment(Experiment[Reach]):
    """Climbs one pair's ladder, rung by rung."""

    kind = "reach"

    def __init__(self, plan: Plan) -> None:
        """`plan` has a single pair."""
        self._plan, self._resolved = plan, plan.resolved
        self._attempts: list[Attempt] = []

    def validate(self) -> None:
        self._pair, self._row = self._plan.first_pair, self._plan.pairs({}).row(0, named=True)
        self.replica_spec = self._resolved.make_replica_spec(self._plan.longest_pair)

    def stages(self) -> Iterator[Stage]:
        stage = RoundsStage(self._resolved.constraints, "pairs", self._climb())
        stage.max_tries = 1  # its user is watching, perhaps in a debugger
        yield stage

    def result(self) -> Reach:
        resolved, pair, attempts = self._resolved, self._pair, self._attempts
        if witness := shortest_witness(attempts):
            outcome = _describe_witness(resolved, pair, witness)
        else:
            outcome = _describe_miss(resolved, pair, attempts)
        return Reach(
            **{name: self._row[name] for name in ("x0", "y", "x0_ids", "y_ids", "y_any")},
            goal=resolved.constraints.goal.describe(several=bool(pair.others)),
            status="reached" if witness else "not_reached",
            base_loss=None if attempts[0].rank is None else attempts[0].loss,
            base_rank=attempts[0].rank,
            model_tokens=sum(attempt.model_tokens for attempt in attempts),
            **outcome,
        )

    def _climb(self) -> Generator[list[Task], list[Attempt], None]:
        resolved, pair, attempts = self._resolved, self._pair, self._attempts
        fixed, seed = resolved.constraints.fixed_tokens(pair), resolved.job.seed
        while step := decide(resolved.ladder, attempts, fixed, resolved.budget.limit).step:
            attempts += yield [ClimbTask(self._row["pair_id"], pair, step, tuple(attempts), seed)]


def _describe_witness(resolved: ResolvedJob, pair: Pair, witness: Attempt) -> dict[str, Any]:
    text, typeable = resolved.template.spelled(pair, witness.prompt)
    has_ratio = resolved.job.asks_for_texts and not pair.others
    contains = any(set(witness.prompt) & set(target) for target in pair.targets)
    return {
        **{name: getattr(witness, name) for name in ("method", "loss", "margin", "probability")},
        "k": len(witness.prompt),
        "prompt_ids": list(witness.prompt),
        "prompt": text,
        "verified": True,
        "contains_target": contains,
        "spells_target": spells(text, resolved.vocabulary.decode_all(pair.targets), contains),
        "typeable": typeable,
        "compression": len(pair.target) / max(1, len(witness.prompt)) if has_ratio else None,
        "input_ids": list(resolved.constraints.frame(pair).around(witness.prompt)),
        "said_ids": None if witness.said is None else list(witness.said),
        "said": None if witness.said is None else resolved.vocabulary.decode(witness.said),
    }


def _describe_miss(
    resolved: ResolvedJob, pair: Pair, attempts: Sequence[Attempt]
) -> dict[str, Any]:
    nearest = max(attempts, key=lambda attempt: attempt.margin)
    text, typeable = resolved.template.spelled(pair, nearest.prompt)
    return {
        "nearest_prompt_ids": list(nearest.prompt),
        "nearest_prompt": text,
        "nearest_typeable": typeable,
        "nearest_margin": nearest.margin,
        "nearest_matched": nearest.matched,
    }
