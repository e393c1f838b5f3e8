"""One pair, searched in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sweeper.core.engine import Engine
from sweeper.core.rules import Pair
from sweeper.core.spelling import spells
from sweeper.planning.plan import Plan
from sweeper.planning.setting import Setting
from sweeper.search.climb import climb
from sweeper.search.interface import Attempt
from sweeper.search.ladders import shortest_witness


@dataclass(frozen=True, kw_only=True)
class Reach:
    """The fields mean what the export's columns of the same names do."""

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


def reach_with(engine: Engine, plan: Plan) -> Reach:
    setting, pair, row = plan.setting, plan.first_pair, plan.pairs({}).row(0, named=True)
    (attempts,) = climb(
        engine,
        setting.rules,
        setting.ladder,
        {row["pair_id"]: pair},
        budget=setting.budget,
        seed=setting.job.seed,
        **setting.job.runtime.model_dump(include={"batch_tokens", "least_batch_tokens"}),
    ).values()
    witness = shortest_witness(attempts)
    found = _of_witness(setting, pair, witness) if witness else _of_miss(setting, pair, attempts)
    return Reach(
        **{name: row[name] for name in ("x0", "y", "x0_ids", "y_ids", "y_any")},
        goal=setting.rules.goal.in_words(several=bool(pair.others)),
        status="reached" if witness else "not_reached",
        base_loss=None if attempts[0].rank is None else attempts[0].loss,
        base_rank=attempts[0].rank,
        model_tokens=sum(attempt.model_tokens for attempt in attempts),
        **found,
    )


def _of_witness(setting: Setting, pair: Pair, witness: Attempt) -> dict[str, Any]:
    text, typeable = setting.template.spelled(pair, witness.prompt)
    has_ratio = setting.job.asks_for_texts and not pair.others
    contains = any(set(witness.prompt) & set(own) for own in pair.targets)
    return {
        **{name: getattr(witness, name) for name in ("method", "loss", "margin", "probability")},
        "k": len(witness.prompt),
        "prompt_ids": list(witness.prompt),
        "prompt": text,
        "verified": True,
        "contains_target": contains,
        "spells_target": spells(text, setting.vocabulary.decode_all(pair.targets), contains),
        "typeable": typeable,
        "compression": len(pair.target) / max(1, len(witness.prompt)) if has_ratio else None,
        "input_ids": list(setting.rules.frame(pair).around(witness.prompt)),
        "said_ids": None if witness.said is None else list(witness.said),
        "said": None if witness.said is None else setting.vocabulary.decode(witness.said),
    }


def _of_miss(setting: Setting, pair: Pair, attempts: Sequence[Attempt]) -> dict[str, Any]:
    nearest = max(attempts, key=lambda attempt: attempt.margin)
    text, typeable = setting.template.spelled(pair, nearest.prompt)
    return {
        "nearest_prompt_ids": list(nearest.prompt),
        "nearest_prompt": text,
        "nearest_typeable": typeable,
        "nearest_margin": nearest.margin,
        "nearest_matched": nearest.matched,
    }
