"""An exploration's tasks. Each keeps a witness for every new token that its prompts lead to."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sweeper.core.batching import Call, Work, intercepted
from sweeper.core.engine import Engine, Scores
from sweeper.core.problem import Ids, Tokens
from sweeper.core.rules import Pair, Rules
from sweeper.search.climb import ClimbTask
from sweeper.search.interface import Attempt
from sweeper.search.ladders import Step
from sweeper.search.verdict import meets_goal, replayed

SCAN_CHUNK = 512
_BATCH = 32
_VISIT, _LEAST_VISIT = 32, 6  # passes for one missing token

Found = dict[str, Any]
"""A task's result, as it is stored: `witnesses` as [token, prompt, margin], and `model_tokens`."""


def aimed(state: Pair, token: int) -> Pair:
    return replace(state, target=(token,))


@dataclass
class _Harvest:
    rules: Rules
    state: Pair
    known: set[int] = field(default_factory=set)
    witnesses: list[list[Any]] = field(default_factory=list)
    spent: int = 0
    leads: list[tuple[Tokens, int]] = field(default_factory=list)
    """Prompts that are yet to be replayed, each with the token that led after it."""

    def found(self) -> Found:
        return {"witnesses": self.witnesses, "model_tokens": self.spent}

    def score(self, prompts: Ids, beside: Tokens = ()) -> Generator[Call, Any, Scores]:
        problem = replace(self.rules.problem(aimed(self.state, 0)), beside=beside)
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
            if token not in self.known and (not prompt or self.rules.accepts(self.state, prompt)):
                problem = self.rules.problem(aimed(self.state, token), prompted=bool(prompt))
                if self.spent + problem.cost(len(prompt)) <= allowance:
                    replay = yield from replayed(problem, prompt, self.rules.min_margin)
                    self.spent += replay.model_tokens
                    if meets_goal(replay, prompt, self.rules.min_margin):
                        self.keep(token, prompt, replay.margin)

    def keep(self, token: int, prompt: Tokens, margin: float) -> None:
        self.known.add(token)
        self.witnesses.append([token, list(prompt), margin])


@dataclass(frozen=True)
class Unprompted:
    key: str
    state: Pair

    def work(self, engine: Engine, rules: Rules) -> Work:
        sequence = rules.frame(self.state).unprompted
        ranking, _ = yield Call.likeliest(sequence, 1 << 30)
        harvest = _Harvest(rules, self.state, spent=len(sequence), leads=[((), int(ranking[0]))])
        yield from harvest.confirm()
        return harvest.found() | {"ranking": ranking.tolist()}


@dataclass(frozen=True)
class Scan:
    key: str
    state: Pair
    start: int

    def work(self, engine: Engine, rules: Rules) -> Work:
        harvest = _Harvest(rules, self.state)
        scores = yield from harvest.score(rules.alphabet.ids[self.start :][:SCAN_CHUNK, None])
        harvest.spent += 0 if self.start else scores.prefix_tokens
        yield from harvest.confirm()
        return harvest.found()


@dataclass(frozen=True)
class Grow:
    """Echoes the state's end with wanted tokens until a batch finds nothing, then searches for the sought."""

    key: str
    state: Pair
    k: int
    wanted: Tokens
    sought: Tokens
    known: frozenset[int]
    allowance: int
    seed: tuple[int, ...]

    def work(self, engine: Engine, rules: Rules) -> Work:
        harvest, rng = (
            _Harvest(rules, self.state, set(self.known)),
            np.random.default_rng(self.seed),
        )
        length = rules.fixed_tokens(aimed(self.state, 0)) + self.k
        echoes, nearest = self._echoes(rules, rng), dict[int, list[Attempt]]()
        # Each prompt may need a replay too.
        while count := min(_BATCH, len(echoes), (self.allowance - harvest.spent) // (2 * length)):
            prompts, echoes = echoes[:count], echoes[count:]
            beside = (yield from harvest.score(prompts, self.sought)).beside
            assert beside is not None
            for column, (token, row) in enumerate(
                zip(self.sought, beside[:, 1].argmax(0), strict=True)
            ):
                loss, margin = beside[row, :, column].tolist()
                if token not in nearest or margin > nearest[token][0].margin:
                    prompt = tuple(prompts[row].tolist())
                    nearest[token] = [Attempt("openings", self.k, False, prompt, loss, margin, 0)]
            had = len(harvest.known)
            yield from harvest.confirm()
            if len(harvest.known) == had:
                break
        while (left := self.allowance - harvest.spent) >= _LEAST_VISIT * length:
            if not (missing := [token for token in nearest if token not in harvest.known]):
                break
            # Every token has a visit before any has another, and each is longer than its last.
            token = min(missing, key=lambda t: (len(nearest[t]), -nearest[t][-1].margin))
            earlier = tuple(nearest[token])
            best = max(earlier, key=lambda attempt: attempt.margin)
            allowance = min(left, _VISIT * len(earlier) * length)
            step = Step("refine", self.k, allowance=allowance, warm_start=best.prompt)
            seed = int(rng.integers(1 << 62))
            search = ClimbTask(f"{token:x}", aimed(self.state, token), step, earlier, seed)
            attempt = yield from intercepted(search.work(engine, rules), harvest.watch)
            harvest.spent += attempt.model_tokens
            nearest[token].append(attempt)
            if attempt.reached:
                harvest.keep(token, attempt.prompt, attempt.margin)
            elif not attempt.cut_short:
                del nearest[token]
            yield from harvest.confirm(self.allowance)
        return harvest.found() | {"allowance": self.allowance}

    def _echoes(self, rules: Rules, rng: np.random.Generator) -> Ids:
        problem = rules.problem(aimed(self.state, 0))
        cue = np.resize((problem.after or problem.before)[::-1], self.k - 1)[::-1]
        echoes = np.array(
            [[*cue, token] if problem.after else [token, *cue] for token in self.wanted]
        )
        return np.where(
            problem.permits(echoes), echoes, rng.choice(rules.alphabet.ids, echoes.shape)
        )
