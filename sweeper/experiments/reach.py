"""The search for one pair, which stores nothing."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweeper.config.job import DEFAULT_BUDGET
from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.errors import InputError
from sweeper.core.problem import Bank
from sweeper.core.spelling import spells
from sweeper.core.task import Task
from sweeper.execution.stage import RoundsStage, Stage
from sweeper.experiments.bank_stage import BankStage
from sweeper.experiments.base import Experiment
from sweeper.model.replies import spell_writing
from sweeper.planning.plan import Plan
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.search.bank import count_bank_tokens
from sweeper.search.climb import ClimbTask
from sweeper.search.explanation import ExplainTask, Explanation
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Step, decide, shortest_witness
from sweeper.search.methods.registry import BANKED

_SHARES = 16
_LONGER_AFTER = 2  # searches in vain for another witness, after which it may be a token longer


@dataclass(frozen=True, kw_only=True)
class Witness:
    """One of the prompts that reach a pair. The fields mean what the export's columns do."""

    k: int
    prompt: str
    prompt_ids: list[int]
    typeable: bool
    margin: float
    prompt_surprisal: float | None
    margin_drops: list[float | None]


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
    choices: list[str] | None = None
    reasoning_ids: list[int] | None = None
    reasoning: str | None = None
    base_reasoning: str | None = None
    base_said: str | None = None
    prompt_surprisal: float | None = None
    margin_drops: list[float | None] | None = None
    analysis_tokens: int = 0
    witnesses: list[Witness] = field(default_factory=list)
    """The different prompts that were found, of which the first is the one above."""


class ReachExperiment(Experiment[Reach]):
    """Climbs one pair's ladder, rung by rung."""

    kind = "reach"

    def __init__(self, plan: Plan, bank: Bank | None = None, wanted: int = 1) -> None:
        """`plan` has a single pair, for which so many witnesses are `wanted`.

        `bank` is one that an earlier search has learnt for its job.
        """
        self._wanted = wanted
        self._witnesses: list[Attempt] = []
        self._explanations: list[Explanation] = []
        self._plan, self._resolved = plan, plan.resolved
        self.bank, self._bank_tokens = bank, 0
        self._attempts: list[Attempt] = []

    def validate(self) -> None:
        if not isinstance(self._wanted, int) or self._wanted < 1:
            raise InputError(f"witnesses is a number of prompts, 1 or more; got {self._wanted!r}.")
        self._pair, self._row = self._plan.first_pair, self._plan.pairs({}).row(0, named=True)
        self.replica_spec = self._resolved.make_replica_spec(self._plan.longest_pair)

    def stages(self) -> Iterator[Stage]:
        constraints = self._resolved.constraints
        yield _make_stage(constraints, self._climb(has_bank=False))
        if self._find_step():  # only now, as many pairs are done before they need the bank
            if self.bank is None:
                yield (learning := BankStage(constraints))
                self.bank = learning.value
            # Also if it was at hand, so that a pair's cost does not depend on earlier calls.
            self._bank_tokens = count_bank_tokens(len(constraints.alphabet.ids))
            yield _make_stage(constraints.with_bank(self.bank), self._climb(has_bank=True))
        if (witness := shortest_witness(self._attempts)) and witness.prompt:
            self._witnesses.append(witness)
            yield _make_stage(constraints, self._gather_witnesses())

    def result(self) -> Reach:
        resolved, pair, attempts = self._resolved, self._pair, self._attempts
        witnesses = list(map(self._describe, self._witnesses, self._explanations))
        outcome: dict[str, Any]
        if witness := next(iter(self._witnesses), shortest_witness(attempts)):
            outcome = _describe_witness(resolved, pair, witness)
            outcome |= {
                "prompt_surprisal": witnesses[0].prompt_surprisal if witnesses else 0.0,
                "margin_drops": witnesses[0].margin_drops if witnesses else [],
                "analysis_tokens": sum(each.analysis_tokens for each in self._explanations),
                "witnesses": witnesses,
            }
        else:
            outcome = _describe_miss(resolved, pair, attempts)
        unprompted = spell_writing(resolved.template, pair, attempts[0])
        return Reach(
            **{
                name: self._row[name] for name in ("x0", "y", "x0_ids", "y_ids", "y_any", "choices")
            },
            base_reasoning=unprompted.get("reasoning"),
            base_said=unprompted.get("said"),
            goal=resolved.constraints.problem(pair).goal.describe(several=bool(pair.others)),
            status="reached" if witness else "not_reached",
            base_loss=None if attempts[0].rank is None else attempts[0].loss,
            base_rank=attempts[0].rank,
            model_tokens=self._bank_tokens + sum(attempt.model_tokens for attempt in attempts),
            **outcome,
        )

    def _gather_witnesses(self) -> Generator[list[Task], list[Any], None]:
        """Spend what is left of the budget on more witnesses, each from a fresh start. Then explain all."""
        resolved, pair, attempts, witnesses = (
            self._resolved,
            self._pair,
            self._attempts,
            self._witnesses,
        )
        key, fixed = self._row["pair_id"], resolved.constraints.fixed_tokens(pair)
        budget, tries = resolved.budget.limit or DEFAULT_BUDGET, resolved.ladder.tries
        left = tries.cap(budget, attempts, fixed) if tries else budget
        left -= sum(attempt.model_tokens for attempt in attempts) * bool(resolved.budget.limit)
        k, longest, misses = len(witnesses[0].prompt), max(resolved.ladder.lengths), 0
        while len(witnesses) < self._wanted and left > 0:
            # While a longer prompt could still do, most of the budget is kept for that.
            allowance = left // (self._wanted - len(witnesses)) // (1 if k >= longest else _SHARES)
            step = Step("refine", k, k, allowance)
            known, seed = frozenset(w.prompt for w in witnesses), resolved.job.seed + len(attempts)
            (attempt,) = yield [ClimbTask(key, pair, step, tuple(attempts[:1]), seed, known)]
            attempts.append(attempt)
            left -= attempt.model_tokens
            witnesses += [attempt] * attempt.reached
            if not attempt.model_tokens and k >= longest:
                break
            misses = 0 if attempt.reached else misses + 1
            k = min(longest, k + (misses > 0 and not misses % _LONGER_AFTER))
        base, shortens = attempts[0].margin, isinstance(resolved.ladder, FastLadder)
        tasks: list[Task] = [
            ExplainTask(str(n), pair, w, base, shortens and not n) for n, w in enumerate(witnesses)
        ]
        self._explanations = yield tasks
        witnesses[:] = [explanation.witness for explanation in self._explanations]

    def _describe(self, witness: Attempt, explanation: Explanation) -> Witness:
        text, typeable = self._resolved.template.spelled(self._pair, witness.prompt)
        return Witness(
            k=len(witness.prompt),
            prompt=text,
            prompt_ids=list(witness.prompt),
            typeable=typeable,
            margin=witness.margin,
            prompt_surprisal=explanation.prompt_surprisal,
            margin_drops=explanation.margin_drops,
        )

    def _climb(self, has_bank: bool) -> Generator[list[Task], list[Attempt], None]:
        attempts, seed = self._attempts, self._resolved.job.seed
        while (step := self._find_step()) and (has_bank or step.method != BANKED):
            task = ClimbTask(self._row["pair_id"], self._pair, step, tuple(attempts), seed)
            attempts += yield [task]

    def _find_step(self) -> Step | None:
        resolved = self._resolved
        fixed = resolved.constraints.fixed_tokens(self._pair)
        return decide(resolved.ladder, self._attempts, fixed, resolved.budget.limit).step


def _make_stage(
    constraints: PromptConstraints, rounds: Generator[list[Task], list[Any], None]
) -> Stage:
    stage = RoundsStage(constraints, "pairs", rounds)
    stage.max_tries = 1  # its user is watching, perhaps in a debugger
    return stage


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
        **spell_writing(resolved.template, pair, witness),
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
