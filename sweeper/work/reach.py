"""One pair, searched in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.job.jobfile import load_job
from sweeper.pairs.frame import identify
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
    vocabulary, rules = setting.vocabulary, setting.rules
    state = vocabulary.checked(x0, "The state x0", vocabulary.encode_states)
    target = vocabulary.checked(y, "The target y", vocabulary.encode_continuations)
    if problem := setting.objection(len(state) + len(target)):
        raise InputError(f"Cannot search this pair: {problem}.")
    key = _pair_id(state, target)
    engine, _ = setting.loader(len(state) + len(target), setting.job.gpus)()
    try:
        pairs, seed = [(key, state, target)], setting.job.seed
        attempts = climb(engine, rules, setting.ladder, pairs, budget=setting.budget, seed=seed)[
            key
        ]
    finally:
        engine.close()
    found: dict[str, Any] = {}
    if witness := shortest_witness(attempts):
        found = {
            "k": len(witness.prompt),
            "prompt_ids": list(witness.prompt),
            "prompt": vocabulary.decode(witness.prompt),
            "method": witness.method,
            "loss": witness.loss,
            "margin": witness.margin,
            "verified": True,
            "contains_target": bool(set(witness.prompt) & set(target)),
            "typeable": vocabulary.round_trips(rules.layout.render(state, witness.prompt)),
        }
    return Reach(
        x0=vocabulary.decode(state),
        y=vocabulary.decode(target),
        x0_ids=list(state),
        y_ids=list(target),
        status="reached" if witness else "not_reached",
        base_loss=attempts[0].loss,
        base_rank=attempts[0].rank or 0,
        model_tokens=sum(attempt.model_tokens for attempt in attempts),
        **found,
    )


def _pair_id(state: Tokens, target: Tokens) -> str:
    pair = pl.DataFrame({"x0_ids": [list(state)], "y_ids": [list(target)]})
    return str(identify(pair, 0)["pair_id"][0])
