"""One pair, searched in this process."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sweeper.job.jobfile import load_job
from sweeper.planning import advice
from sweeper.planning.plan import plan_of_one
from sweeper.planning.setting import make_setting
from sweeper.search.climb import climb
from sweeper.search.ladders import shortest_witness


@dataclass(frozen=True, kw_only=True)
class Reach:
    """The fields mean what the export's columns of the same names do."""

    x0: str
    y: str
    x0_ids: list[int]
    y_ids: list[int]
    status: str
    base_loss: float
    base_rank: int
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


def reach(model: str, x0: str | Sequence[int], y: str | Sequence[int], **job: Any) -> Reach:
    """Find a short prompt that makes `model` say `y` after `x0`, each given as text or as ids.

    Further keywords are job keys, such as `budget=100_000` or `prompt={"forbid_target": True}`.
    """
    setting = make_setting(load_job({**job, "model": model}))
    plan = plan_of_one(setting, x0, y)
    advice.give(plan.advice)
    pair, row = plan.first_pair, plan.pairs({}).row(0, named=True)
    engine, _ = setting.loader(plan.longest_pair, setting.job.gpus)()
    with closing(engine):
        pairs = {row["pair_id"]: pair}
        (attempts,) = climb(
            engine,
            setting.rules,
            setting.ladder,
            pairs,
            budget=setting.budget,
            seed=setting.job.seed,
        ).values()
    found: dict[str, Any] = {}
    if witness := shortest_witness(attempts):
        text, typeable = setting.template.spelled(pair, witness.prompt)
        found = {
            "k": len(witness.prompt),
            "prompt_ids": list(witness.prompt),
            "prompt": text,
            "method": witness.method,
            "loss": witness.loss,
            "margin": witness.margin,
            "verified": True,
            "contains_target": bool(set(witness.prompt) & set(pair.target)),
            "typeable": typeable,
        }
    return Reach(
        **{name: row[name] for name in ("x0", "y", "x0_ids", "y_ids")},
        status="reached" if witness else "not_reached",
        base_loss=attempts[0].loss,
        base_rank=attempts[0].rank or 0,
        model_tokens=sum(attempt.model_tokens for attempt in attempts),
        **found,
    )
