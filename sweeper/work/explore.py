"""The set of next tokens that prompts can reach from one state: exact at k = 1, a bound beyond."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

from sweeper.core.problem import Tokens
from sweeper.core.rules import Pair, Rules
from sweeper.core.task import Task
from sweeper.planning.setting import Setting
from sweeper.search.harvest import SCAN_CHUNK, Found, Grow, Scan, Unprompted, aimed
from sweeper.store.task_log import TaskLog
from sweeper.store.writer import Writer
from sweeper.work.workload import TaskList

DEFAULT_BUDGET = 100_000
_GROWTH_PROMPTS = 256  # a task's allowance, in passes
_ECHOED, _SOUGHT = 192, 4  # tokens for a task; a search pays only for the likeliest


class _Stage(TaskList):
    def __init__(self, rules: Rules, tasks: list[Task], log: TaskLog) -> None:
        super().__init__(rules, [task for task in tasks if task.key not in log.results])
        self.total, self._log = len(tasks), log
        self.results.update((task.key, None) for task in tasks if task.key in log.results)

    def finish(self, key: Hashable, value: Found) -> None:
        super().finish(key, None)
        self._log.add(str(key), value)

    def commit(self) -> None:
        self._log.commit()


class Exploration:
    def __init__(
        self, setting: Setting, state: Pair, max_k: int, budget: int | None, writer: Writer
    ) -> None:
        self._setting, self._state, self._max_k = setting, state, max_k
        self._budget = budget or DEFAULT_BUDGET
        self._log = TaskLog(writer)
        self._stored: dict[str, Found] = self._log.results

    def stages(self) -> Iterator[tuple[int, TaskList]]:
        """One workload for each k. Each must be finished before the next is asked for."""
        starts = range(0, len(self._setting.rules.alphabet.ids), SCAN_CHUNK)
        yield 0, self._stage([Unprompted("0/0", self._state)])
        yield 1, self._stage([Scan(f"1/{start}", self._state, start) for start in starts])
        for k in range(2, self._max_k + 1):
            yield k, self._stage(self._growth(k))

    def result(self) -> dict[str, Any]:
        vocabulary, witnesses = self._setting.vocabulary, self._witnesses(self._max_k)
        state, spelled = self._state, self._setting.template.spelled
        lengths = [len(prompt) for prompt, _ in witnesses.values()]
        return {
            "x0": state.text or vocabulary.decode(state.state),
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
                    **dict(zip(("prompt", "typeable"), spelled(state, tuple(prompt)), strict=True)),
                    "margin": margin,
                }
                for token, (prompt, margin) in witnesses.items()
            ],
        }

    def _stage(self, tasks: list[Task]) -> TaskList:
        return _Stage(self._setting.rules, tasks, self._log)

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
        length = self._setting.rules.problem(aimed(self._state, 0)).length(k)
        known = frozenset(self._witnesses(k - 1))
        wanted = [token for token in self._stored["0/0"]["ranking"] if token not in known]
        granted = {
            key: found["allowance"]
            for key, found in self._stored.items()
            if key.startswith(f"{k}/")
        }
        left = self._budget // (self._max_k - 1) - sum(granted.values())
        tasks: list[Task] = []
        number = 0
        while wanted and left >= 2 * length:
            if (key := f"{k}/{number}") not in granted:
                allowance, seed = (
                    min(left, _GROWTH_PROMPTS * length),
                    (self._setting.job.seed, k, number),
                )
                echoed, sought = (_slice(wanted, size, number) for size in (_ECHOED, _SOUGHT))
                tasks.append(Grow(key, self._state, k, echoed, sought, known, allowance, seed))
                left -= allowance
            number += 1
        return tasks


def _slice(tokens: list[int], size: int, number: int) -> Tokens:
    """The next so many for each number, starting again after the last."""
    start = number % math.ceil(len(tokens) / size) * size
    return tuple(tokens[start : start + size])
