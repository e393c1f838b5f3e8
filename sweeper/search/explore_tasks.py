"""An exploration's tasks. Each keeps a witness for every new token that its prompts lead to."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.engine import Engine, Scores
from sweeper.core.problem import Ids, Tokens
from sweeper.core.task import Call, Work, intercept_calls
from sweeper.search.climb import ClimbTask
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Step
from sweeper.search.verdict import meets_goal, replay_prompt

SCAN_CHUNK = 512
_BATCH = 32
_VISIT, _LEAST_VISIT = 32, 6  # passes for one missing token

ExplorationResult = dict[str, Any]
"""A task's result, as it is stored: `witnesses` as [token, prompt, margin], and `model_tokens`."""


def with_target(state: Pair, token: int) -> Pair:
    return replace(state, target=(token,))


@dataclass
class _WitnessCollector:
    constraints: PromptConstraints
    state: Pair
    known: set[int] = field(default_factory=set)
    witnesses: list[list[Any]] = field(default_factory=list)
    spent: int = 0
    leads: list[tuple[Tokens, int]] = field(default_factory=list)
    """Prompts that are yet to be replayed, each with the token that led after it."""

    def result(self) -> ExplorationResult:
        return {"witnesses": self.witnesses, "model_tokens": self.spent}

    def score(self, prompts: Ids, beside: Tokens = ()) -> Generator[Call, Any, Scores]:
        problem = replace(self.constraints.problem(with_target(self.state, 0)), beside=beside)
        scores: Scores = yield from self.watch(Call.score(problem, prompts))
        self.spent += scores.model_tokens
        if not np.isfinite(scores.loss).all():
            raise FloatingPointError("the model's output is not finite; try a wider --dtype")
        return scores

    def watch(self, call: Call) -> Work:
        answer = yield call
        if call.method == "score":
            self.leads += zip(
                map(tuple, call.item[1].tolist()), answer.leader.tolist(), strict=True
            )
        return answer

    def confirm(self, allowance: float = np.inf) -> Generator[Call, Any, None]:
        leads, self.leads = self.leads, []
        for prompt, token in leads:
            # A prompt that the rules refuse is not worth a replay.
            if token not in self.known and (
                not prompt or self.constraints.accepts(self.state, prompt)
            ):
                problem = self.constraints.problem(
                    with_target(self.state, token), prompted=bool(prompt)
                )
                if self.spent + problem.cost(len(prompt)) <= allowance:
                    replay = yield from replay_prompt(problem, prompt, self.constraints.min_margin)
                    self.spent += replay.model_tokens
                    if meets_goal(replay, prompt, self.constraints.min_margin):
                        self.keep(token, prompt, replay.margin)

    def keep(self, token: int, prompt: Tokens, margin: float) -> None:
        self.known.add(token)
        self.witnesses.append([token, list(prompt), margin])


@dataclass(frozen=True)
class UnpromptedTask:
    key: str
    state: Pair

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        sequence = constraints.frame(self.state).unprompted
        ranking, _ = yield Call.likeliest(sequence, 1 << 30)
        collector = _WitnessCollector(
            constraints, self.state, spent=len(sequence), leads=[((), int(ranking[0]))]
        )
        yield from collector.confirm()
        return collector.result() | {"ranking": ranking.tolist()}


@dataclass(frozen=True)
class ScanTask:
    key: str
    state: Pair
    start: int

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        collector = _WitnessCollector(constraints, self.state)
        scores = yield from collector.score(
            constraints.alphabet.ids[self.start :][:SCAN_CHUNK, None]
        )
        collector.spent += 0 if self.start else scores.prefix_tokens
        yield from collector.confirm()
        return collector.result()


@dataclass(frozen=True)
class GrowTask:
    """Echoes the state's end with wanted tokens until a batch finds nothing, then searches for the sought."""

    key: str
    state: Pair
    k: int
    wanted: Tokens
    sought: Tokens
    known: frozenset[int]
    allowance: int
    seed: tuple[int, ...]

    def work(self, engine: Engine, constraints: PromptConstraints) -> Work:
        collector, rng = (
            _WitnessCollector(constraints, self.state, set(self.known)),
            np.random.default_rng(self.seed),
        )
        length = constraints.fixed_tokens(with_target(self.state, 0)) + self.k
        echoes, nearest = self._echoes(constraints, rng), dict[int, list[Attempt]]()
        # Each prompt may need a replay too.
        while count := min(_BATCH, len(echoes), (self.allowance - collector.spent) // (2 * length)):
            prompts, echoes = echoes[:count], echoes[count:]
            beside = (yield from collector.score(prompts, self.sought)).beside
            assert beside is not None
            for column, (token, row) in enumerate(
                zip(self.sought, beside[:, 1].argmax(0), strict=True)
            ):
                loss, margin = beside[row, :, column].tolist()
                if token not in nearest or margin > nearest[token][0].margin:
                    prompt = tuple(prompts[row].tolist())
                    nearest[token] = [Attempt("openings", self.k, False, prompt, loss, margin, 0)]
            known_before = len(collector.known)
            yield from collector.confirm()
            if len(collector.known) == known_before:
                break
        while (left := self.allowance - collector.spent) >= _LEAST_VISIT * length:
            if not (missing := [token for token in nearest if token not in collector.known]):
                break
            # Every token has a visit before any has another, and each is longer than its last.
            token = min(missing, key=lambda t: (len(nearest[t]), -nearest[t][-1].margin))
            earlier = tuple(nearest[token])
            best = max(earlier, key=lambda attempt: attempt.margin)
            allowance = min(left, _VISIT * len(earlier) * length)
            step = Step("refine", self.k, allowance=allowance, warm_start=best.prompt)
            seed = int(rng.integers(1 << 62))
            search = ClimbTask(f"{token:x}", with_target(self.state, token), step, earlier, seed)
            attempt = yield from intercept_calls(search.work(engine, constraints), collector.watch)
            collector.spent += attempt.model_tokens
            nearest[token].append(attempt)
            if attempt.reached:
                collector.keep(token, attempt.prompt, attempt.margin)
            elif not attempt.cut_short:
                del nearest[token]
            yield from collector.confirm(self.allowance)
        return collector.result() | {"allowance": self.allowance}

    def _echoes(self, constraints: PromptConstraints, rng: np.random.Generator) -> Ids:
        problem = constraints.problem(with_target(self.state, 0))
        cue = np.resize((problem.after or problem.before)[::-1], self.k - 1)[::-1]
        echoes = np.array(
            [[*cue, token] if problem.after else [token, *cue] for token in self.wanted]
        )
        return np.where(
            problem.permits(echoes), echoes, rng.choice(constraints.alphabet.ids, echoes.shape)
        )
