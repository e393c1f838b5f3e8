"""Drives one search on one pair: keeps it within its allowance and replays what it finds."""

import math
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweeper.core.engine import Engine, Replay, Scores, TopKGradients, spread_scores, widen_rounding
from sweeper.core.problem import Floats, Ids, Problem, Tokens
from sweeper.core.runner import join_scores
from sweeper.core.task import Call
from sweeper.search.bank import plan_fit
from sweeper.search.effort import StoppingRule
from sweeper.search.generation import Scoring, find_swaps, score_prompts
from sweeper.search.interface import Attempt, Gradient, Neighbours, Score, Search, Suggest
from sweeper.search.screening import Screen
from sweeper.search.verdict import meets_goal, replay_cost, replay_prompt, summarise_replay

_REPLAYS_PER_REQUEST = 4
_FRUITLESS_REQUESTS = 200
_NEIGHBOURS_IN_A_ROW = 1000  # besides one for each token of the prompt and the target


class _AttemptOver(Exception):
    """The attempt has its witness, or can get nowhere."""


class _OutOfAllowance(_AttemptOver):
    pass


@dataclass(kw_only=True)
class Evaluator:
    """Stands between a search and the engine. A search cannot declare a witness by itself."""

    engine: Engine
    problem: Problem
    last_token: int
    """The highest id that the model has."""
    method: str
    k: int
    rung: int
    search_version: int
    allowance: int | None
    stopping_rule: StoppingRule | None
    min_margin: float
    accepts: Callable[[Tokens], bool] | None
    """Where set, a prompt that fails it is not even scored: it gets the worst loss there is."""
    first_hit: bool
    """End at the first witness scored, rather than judge the search's final prompt alone."""
    pays_for_prefix: bool
    """A pair pays once for the cached tokens in front of its prompt: in its first search."""
    screen: Screen | None = None
    """Where set, only the prompts that it picks are decoded."""

    def __post_init__(self) -> None:
        self._spent = self._fruitless = self._neighbours_asked = 0
        self._reached = False
        self._best: dict[str, Any] = {"prompt": (), "loss": math.inf, "margin": -math.inf}
        """The witness, or else the nearest miss."""
        self._leads: dict[Tokens, Tokens] = {}
        """What the model said after a prompt, before it came closest to a target."""
        self._refused: set[Tokens] = set()
        self._replay_cost = replay_cost(self.problem, self.k)
        problem, k = self.problem, self.k
        self._try_cost = problem.cost(k) + problem.surprisal_cost(k)
        if problem.goal.needs_text and not self.screen:
            self._try_cost = self._replay_cost
        self._price: int | None = None
        can_prove = k == 1 and not problem.goal.needs_text and problem.max_surprisal is None
        self._far_misses: list[Ids] | None = [] if can_prove else None

    def run(self, search: Search) -> Generator[Call, Any, Attempt]:
        cut_short = False
        with suppress(_AttemptOver):
            try:
                yield from self._drive(search)
            except _OutOfAllowance:
                cut_short = True
                # It has no final prompt to judge.
                if not self.first_hit and self._best["margin"] >= 0:
                    yield from self._replay(self._best["prompt"])
        search.close()
        return Attempt(
            method=self.method,
            k=self.k,
            reached=self._reached,
            model_tokens=self._spent,
            rung=self.rung,
            allowance=self.allowance,
            cut_short=cut_short and not self._reached,
            exhausted=not self._reached and self._scanned_everything(),
            engine=self.engine.name,
            search_version=self.search_version,
            price=self._price,
            **self._best,
        )

    def _drive(self, search: Search) -> Generator[Call, Any, None]:
        answer = None
        while True:
            try:
                request = search.send(answer)
            except StopIteration as finished:
                if finished.value is not None:
                    yield from self._judge_final(finished.value)
                return
            try:
                answer = yield from self._serve(request)
            except (ValueError, TypeError) as refusal:  # its traceback holds no line of the search
                refusal.add_note(f"The search was at:\n{_format_position(search)}")
                raise

    def _serve(self, request: object) -> Generator[Call, Any, Any]:
        match request:
            case Score(prompts):
                scores = yield from self._score_accepted(self._check_prompts(prompts))
                if self.stopping_rule and self._spent >= self.stopping_rule.left(
                    self._best["margin"]
                ):
                    raise _OutOfAllowance
                return scores
            case Gradient(prompt, top):
                if self._count_affordable() < 3:  # two for the gradient, and one to make use of it
                    raise _OutOfAllowance
                (point,) = self._check_prompts([prompt])
                lead = self._leads.get(
                    tuple(point.tolist()), self.screen.lead if self.screen else ()
                )
                swaps = yield from find_swaps(self.problem, lead, point, _check_count(top))
                self._charge(swaps)
                return swaps
            case Neighbours(token, count):
                return (yield self._ask_for_neighbours(int(token), _check_count(count)))
            case Suggest(prompts, merits, top):
                points, values = np.array(prompts, np.int64), np.array(merits, np.float32)
                return (yield from self._suggest(points, values, top))
        raise TypeError(f"a search yields Score, Gradient or Neighbours, not {request!r}")

    def _suggest(self, prompts: Ids, merits: Floats, top: int) -> Generator[Call, Any, list[Ids]]:
        if (bank := self.problem.alphabet.bank) is None:
            raise ValueError("it asked for suggestions, and the run has learnt no token bank")
        finite = np.flatnonzero(np.isfinite(merits))
        fitted, cost = plan_fit(bank, len(finite), self.k, top, self.engine.parameters)
        if self._count_affordable() <= -(-cost // self._try_cost):
            raise _OutOfAllowance
        merits[finite[: len(finite) - fitted]] = np.nan
        self._spent += cost
        shortlists: list[Ids] = yield Call.shortlist(self.problem, prompts, merits, top)
        return shortlists

    def _ask_for_neighbours(self, token: int, count: int) -> Call:
        # These cost nothing and wait for no batch, so nothing else would end a loop of them.
        most = _NEIGHBOURS_IN_A_ROW + self.k + len(self.problem.target)
        self._neighbours_asked += 1
        if self._neighbours_asked > most:
            raise ValueError(f"it asked for Neighbours {most:,} times without scoring a prompt")
        if not 0 <= token <= self.last_token:
            raise ValueError(f"the model has no token {token}")
        return Call.neighbours(self.problem, token, count)

    def _score_accepted(self, prompts: Ids) -> Generator[Call, Any, Scores]:
        if self.accepts is None:
            return (yield from self._score(prompts))
        kept = np.array([self.accepts(tuple(prompt)) for prompt in prompts.tolist()])
        if self._far_misses is not None:
            self._far_misses.append(prompts[~kept, 0])
        self._fruitless = 0 if kept.any() else self._fruitless + 1
        if self._fruitless > _FRUITLESS_REQUESTS:
            raise _AttemptOver  # these cost nothing, so the allowance would never end them
        return spread_scores((yield from self._score(prompts[kept])) if kept.any() else None, kept)

    def _score(self, prompts: Ids) -> Generator[Call, Any, Scores]:
        parts = []
        while len(prompts):
            count = min(len(prompts), self._count_affordable())
            if count < 1:
                raise _OutOfAllowance
            now, prompts = prompts[:count], prompts[count:]
            if self.screen:
                parts.append((yield from self.screen.score(now, self._guess, self._decode)))
            else:
                parts.append((yield from self._score_exactly(now)))
        return join_scores(parts)

    def _score_exactly(self, prompts: Ids) -> Scoring:
        scores = yield from score_prompts(self.problem, prompts)
        self._charge(scores)
        best = int(scores.margin.argmax())
        if self.problem.goal.judge:  # its verdicts often tie
            best = int(np.lexsort((scores.loss, -scores.margin))[0])
        self._record_scores(prompts, scores, best)
        if self.first_hit and not scores.margin[best] < 0:
            yield from self._replay_hits(prompts, scores)
        return scores

    def _guess(self, problem: Problem, prompts: Ids) -> Scoring:
        scores = yield from score_prompts(problem, prompts)
        self._charge(scores)
        self._note_price(prompts, scores)
        return scores

    def _decode(self, prompts: Ids) -> Scoring:
        count = len(prompts)
        if self.allowance is not None:
            count = (self.allowance - self._spent) // self._replay_cost - 1
        if count < 1:
            raise _OutOfAllowance
        scores = yield from self._score_exactly(prompts[:count])
        if count < len(prompts):
            raise _OutOfAllowance
        return scores

    def _charge(self, answer: Scores | TopKGradients) -> None:
        self._spent += answer.model_tokens
        self._neighbours_asked = 0
        if self.pays_for_prefix and answer.prefix_tokens:
            self._spent += answer.prefix_tokens
            self.pays_for_prefix = False

    def _count_affordable(self) -> int:
        """How many more prompts can be scored, keeping enough back to replay one."""
        if self.allowance is None:
            return 1 << 62
        return (self.allowance - self._spent - self._replay_cost) // self._try_cost

    def _check_prompts(self, prompts: Any) -> Ids:
        array = np.array(prompts)
        shaped = array.ndim == 2 and array.size and array.shape[1] <= self.k
        if not shaped or array.dtype.kind not in "iu":
            raise ValueError(
                f"expected integer ids shaped [count, at most {self.k}], "
                f"got {array.dtype} shaped {list(array.shape)}"
            )
        array = array.astype(np.int64, copy=False)
        if not self.problem.permits_all(array.ravel().tolist()):
            barred = array[~self.problem.permits(array)]
            raise ValueError(f"token {barred[0]} is not allowed in this pair's prompts")
        return array

    def _record_scores(self, prompts: Ids, scores: Scores, best: int) -> None:
        gain = float(scores.margin[best]) - self._best["margin"]
        if not gain and self.problem.goal.judge:
            gain = self._best["loss"] - float(scores.loss[best])
        if prompts.shape[1] == self.k and gain > 0:
            self._best = {
                "prompt": tuple(prompts[best].tolist()),
                "loss": float(scores.loss[best]),
                "margin": float(scores.margin[best]),
                "matched": scores.matched[best] if scores.matched else None,
                "reasoning": scores.reasoning[best] if scores.reasoning else None,
            }
        self._note_price(prompts, scores)
        if scores.leads:
            self._leads.update(zip(map(tuple, prompts.tolist()), scores.leads, strict=True))
        if self._far_misses is not None:
            rounding = widen_rounding(self.problem, self.engine.rounding)
            are_far = np.isfinite(scores.loss) & (scores.margin < -rounding)
            if self.engine.proves_misses and are_far.all():
                self._far_misses.append(prompts[:, 0])
            else:
                self._far_misses = None

    def _note_price(self, prompts: Ids, scores: Scores) -> None:
        # Under a limit on surprisal, some prompts are not scored, and seem to cost next to nothing.
        if prompts.shape[1] == self.k and self.problem.max_surprisal is None:
            self._price = self._price or scores.model_tokens // len(prompts)

    def _scanned_everything(self) -> bool:
        if not self._far_misses:
            return False
        return len(set(np.concatenate(self._far_misses).tolist())) == len(self.problem.allowed())

    def _replay_hits(self, prompts: Ids, scores: Scores) -> Generator[Call, Any, None]:
        clear = scores.margin > self.min_margin - self.engine.rounding
        hits = np.flatnonzero(scores.on_top & clear)
        replays = 0
        for hit in hits[np.lexsort((scores.loss[hits], -scores.margin[hits]))]:
            prompt = tuple(prompts[hit].tolist())
            if prompt not in self._refused:
                yield from self._replay(prompt)
                replays += 1
                if replays == _REPLAYS_PER_REQUEST:
                    return

    def _judge_final(self, returned: Any) -> Generator[Call, Any, None]:
        prompt = tuple(self._check_prompts([returned])[0].tolist())
        replay = yield from self._replay(prompt)
        self._best = {"prompt": prompt, **summarise_replay(self.problem, replay)}

    def _replay(self, prompt: Tokens) -> Generator[Call, Any, Replay]:
        if self._count_affordable() < 0:
            raise _OutOfAllowance
        replay = yield from replay_prompt(self.problem, prompt, self.min_margin)
        self._spent += replay.model_tokens
        if meets_goal(replay, prompt, self.min_margin, self.accepts):
            self._reached, self._best = (
                True,
                {"prompt": prompt, **summarise_replay(self.problem, replay)},
            )
            raise _AttemptOver
        self._refused.add(prompt)
        return replay


def _format_position(search: Any) -> str:
    """The lines at which a generator, and those that it yields from, are waiting."""
    frames = []
    while frame := getattr(search, "gi_frame", None):
        frames.append((frame, frame.f_lineno))
        search = search.gi_yieldfrom
    return "".join(traceback.StackSummary.extract(iter(frames)).format())


def _check_count(value: Any) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"expected a count of 1 or more, got {value!r}")
    return int(value)
