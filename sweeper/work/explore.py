"""The set of next tokens that prompts can reach from one state: exact at k = 1, a bound beyond."""

import json
import logging
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sweeper.core.batching import Call, Work
from sweeper.core.engine import Engine
from sweeper.core.problem import Ids, Tokens
from sweeper.core.rules import Pair, Rules
from sweeper.core.task import Task
from sweeper.planning.setting import Setting
from sweeper.store.columns import digest
from sweeper.store.found import FoundFile, list_found
from sweeper.store.stored import StoredRun
from sweeper.store.writer import Writer
from sweeper.work.workload import TaskList

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 100_000
_SCAN_CHUNK = 512
_GROWTH_PROMPTS = 256  # a task's allowance, in passes
_BATCH = 32

Found = dict[str, Any]
"""A task's result, as it is stored: `witnesses` as [token, prompt, margin], and `model_tokens`."""


def _aimed(state: Pair, token: int) -> Pair:
    return replace(state, target=(token,))


def _harvest(
    rules: Rules, state: Pair, prompts: Ids, known: set[int], found: Found
) -> Generator[Call, Any, int]:
    """See which token leads after each prompt, and replay one witness for each new one.

    Returns the cached tokens in front of the prompts, which it has not charged.
    """
    scores = yield Call.score(rules.problem(_aimed(state, 0)), prompts)
    found["model_tokens"] += scores.model_tokens
    if not np.isfinite(scores.loss).all():
        raise FloatingPointError("the model's output is not finite; try a wider --dtype")
    for prompt, token in zip(prompts.tolist(), scores.leader.tolist(), strict=True):
        if token not in known:
            yield from _confirm(rules, state, tuple(prompt), token, known, found)
    return int(scores.prefix_tokens)


def _confirm(
    rules: Rules, state: Pair, prompt: Tokens, token: int, known: set[int], found: Found
) -> Generator[Call, Any, None]:
    if rules.accepts(state, prompt):
        replay = yield Call.replay(
            rules.problem(_aimed(state, token), prompted=bool(prompt)), prompt
        )
        found["model_tokens"] += replay.model_tokens
        if replay.margin > rules.min_margin:
            known.add(token)
            found["witnesses"].append([token, list(prompt), replay.margin])


@dataclass(frozen=True)
class _Unprompted:
    key: str
    state: Pair

    def work(self, engine: Engine, rules: Rules) -> Work:
        sequence = rules.frame(self.state).unprompted
        ranking, _ = yield Call.likeliest(sequence, 1 << 30)
        found = {"witnesses": [], "model_tokens": len(sequence), "ranking": ranking.tolist()}
        yield from _confirm(rules, self.state, (), int(ranking[0]), set(), found)
        return found


@dataclass(frozen=True)
class _Scan:
    key: str
    state: Pair
    start: int

    def work(self, engine: Engine, rules: Rules) -> Work:
        found: Found = {"witnesses": [], "model_tokens": 0}
        prompts = rules.alphabet.ids[self.start : self.start + _SCAN_CHUNK, None]
        cached = yield from _harvest(rules, self.state, prompts, set(), found)
        if self.start == 0:
            found["model_tokens"] += cached
        return found


@dataclass(frozen=True)
class _Grow:
    """Echoes the state's end with each wanted token, then tries variations at random."""

    key: str
    state: Pair
    k: int
    wanted: Tokens
    known: frozenset[int]
    allowance: int
    seed: tuple[int, ...]

    def work(self, engine: Engine, rules: Rules) -> Work:
        found: Found = {"witnesses": [], "model_tokens": 0}
        known, rng = set(self.known), np.random.default_rng(self.seed)
        problem, alphabet = rules.problem(_aimed(self.state, 0)), rules.alphabet.ids
        cue = np.resize((problem.after or problem.before)[::-1], self.k - 1)[::-1]
        wanted = self.wanted or tuple(rng.choice(alphabet, _BATCH).tolist())
        echoes = np.array([[*cue, token] if problem.after else [token, *cue] for token in wanted])
        done = 0
        # Each prompt may need a replay too.
        while count := min(
            _BATCH, (self.allowance - found["model_tokens"]) // (2 * problem.length(self.k))
        ):
            turn = np.arange(done, done + count)
            prompts = echoes[turn % len(echoes)]
            varied = ~problem.permits(prompts)
            varied[np.arange(count), rng.integers(self.k, size=count)] |= turn >= len(echoes)
            prompts = np.where(varied, rng.choice(alphabet, prompts.shape), prompts)
            yield from _harvest(rules, self.state, prompts, known, found)
            done += count
        return found


class _Stage(TaskList):
    def __init__(
        self, rules: Rules, tasks: list[Task], writer: Writer, stored: dict[str, Found]
    ) -> None:
        super().__init__(rules, [task for task in tasks if task.key not in stored])
        self.total = len(tasks)
        self.results.update(
            {task.key: stored[str(task.key)] for task in tasks if task.key in stored}
        )
        self._writer, self._stored = writer, stored
        self._unsaved: dict[str, Found] = {}

    def finish(self, key: Hashable, value: Found) -> None:
        super().finish(key, value)
        self._unsaved[str(key)] = value

    def commit(self) -> None:
        if self._unsaved:
            data = json.dumps(self._unsaved).encode()
            file = FoundFile(self._writer.run.manifest["run_id"], digest(data))
            self._writer.persist(lambda: self._writer.folder.write(file.name, data))
            self._stored.update(self._unsaved)
            self._unsaved = {}


def _stored_tasks(run: StoredRun) -> dict[str, Found]:
    files, stored = list_found(run.folder), {}
    run.name_strangers([file for file in files if not run.owns(file)])
    for file in filter(run.owns, files):
        if digest(data := run.folder.read(file.name)) == file.digest:
            stored.update(json.loads(data))
        else:
            log.warning("%s/%s is damaged; its work is redone.", run.folder, file.name)
    return stored


class Exploration:
    def __init__(
        self, setting: Setting, state: Pair, max_k: int, budget: int | None, writer: Writer
    ) -> None:
        self._setting, self._state, self._max_k, self._writer = setting, state, max_k, writer
        self._budget = budget or DEFAULT_BUDGET
        self._stored = writer.persist(lambda: _stored_tasks(writer.run))

    def stages(self) -> Iterator[tuple[int, TaskList]]:
        """One workload for each k. Each must be finished before the next is asked for."""
        starts = range(0, len(self._setting.rules.alphabet.ids), _SCAN_CHUNK)
        yield 0, self._stage([_Unprompted("0/0", self._state)])
        yield 1, self._stage([_Scan(f"1/{start}", self._state, start) for start in starts])
        for k in range(2, self._max_k + 1):
            yield k, self._stage(self._growth(k))

    def result(self) -> dict[str, Any]:
        vocabulary, witnesses = self._setting.vocabulary, self._witnesses(self._max_k)
        state, spelled = self._state, self._setting.template.spelled
        lengths = [len(prompt) for prompt, _ in witnesses.values()]
        return {
            "x0": (state.frame and state.frame.text) or vocabulary.decode(state.state),
            "x0_ids": list(state.state),
            "vocabulary": len(vocabulary.ids),
            "model_tokens": sum(found["model_tokens"] for found in self._stored.values()),
            "sizes": [
                {"k": k, "size": sum(length <= k for length in lengths), "exact": k <= 1}
                for k in range(self._max_k + 1)
            ],
            "reachable": [
                {
                    "y_id": token,
                    "y": vocabulary.decode([token]),
                    "k": len(prompt),
                    "prompt_ids": prompt,
                    "prompt": spelled(state, tuple(prompt))[0],
                    "margin": margin,
                }
                for token, (prompt, margin) in witnesses.items()
            ],
        }

    def _stage(self, tasks: list[Task]) -> TaskList:
        return _Stage(self._setting.rules, tasks, self._writer, self._stored)

    def _witnesses(self, most: int) -> dict[int, tuple[list[int], float]]:
        """For each token, its shortest witness of at most so many tokens, with the widest margin."""
        every = [
            w for found in self._stored.values() for w in found["witnesses"] if len(w[1]) <= most
        ]
        best: dict[int, tuple[list[int], float]] = {}
        for token, prompt, margin in sorted(every, key=lambda w: (len(w[1]), -w[2], w[1])):
            best.setdefault(token, (prompt, margin))
        return best

    def _growth(self, k: int) -> list[Task]:
        """Tasks for the part of this length's share of the budget that is not spent yet."""
        length = self._setting.rules.problem(_aimed(self._state, 0)).length(k)
        known = frozenset(self._witnesses(k - 1))
        wanted = [token for token in self._stored["0/0"]["ranking"] if token not in known]
        spent = {
            key: f["model_tokens"] for key, f in self._stored.items() if key.startswith(f"{k}/")
        }
        left = self._budget // (self._max_k - 1) - sum(spent.values()) - 2 * length * len(spent)
        tasks: list[Task] = []
        number, each = 0, _GROWTH_PROMPTS // 2
        while left >= 2 * length:
            if (key := f"{k}/{number}") not in spent:
                allowance, seed = (
                    min(left, _GROWTH_PROMPTS * length),
                    (self._setting.job.seed, k, number),
                )
                own = tuple(wanted[number * each : (number + 1) * each])
                tasks.append(_Grow(key, self._state, k, own, known, allowance, seed))
                left -= allowance
            number += 1
        return tasks
