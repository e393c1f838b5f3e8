"""An exploration: the next tokens that prompts reach from one state. Exact at k = 1, a bound beyond."""

import hashlib
import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from sweeper.config.job import Job
from sweeper.config.job_file import load_job
from sweeper.config.record import make_job_identity
from sweeper.core.constraints import Pair
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.core.task import Task
from sweeper.execution.stage import Stage
from sweeper.experiments.base import Experiment
from sweeper.experiments.stages import LoggedTaskList
from sweeper.planning.planner import Side, plan_of_one
from sweeper.planning.resolved_job import ResolvedJob, resolve_job
from sweeper.planning.resume import check_input_of_exploration, check_same_job, make_identity
from sweeper.results.findings import Exploration, ReachableToken
from sweeper.search.explore_tasks import (
    SCAN_CHUNK,
    ExplorationResult,
    GrowTask,
    ScanTask,
    UnpromptedTask,
    with_target,
)
from sweeper.store.directory import RunDirectory
from sweeper.store.task_log import TaskLog

if TYPE_CHECKING:
    from sweeper.model.in_memory import ModelDescription

DEFAULT_BUDGET = 100_000
_GROWTH_PROMPTS = 256  # a task's allowance, in passes
_ECHOED, _SOUGHT = 192, 4  # tokens for a task; a search pays only for the likeliest


class ExploreExperiment(Experiment[Exploration]):
    """Scans every one-token prompt, then grows longer ones towards the tokens that are left."""

    kind = "explore"

    def __init__(
        self,
        job: Job,
        x0: Side,
        max_k: int,
        budget: int | None = None,
        loaded: "ModelDescription | None" = None,
    ) -> None:
        """With no `out`, the folder is named after the job, so that the same command resumes."""
        self._job, self._x0, self._max_k, self._loaded = job, x0, max_k, loaded
        self._budget = budget or job.budget or DEFAULT_BUDGET

    def validate(self) -> None:
        _check_job(self._job, self._max_k)
        self._max_k = int(self._max_k)
        # This ladder only says how long prompts get.
        job = load_job(self._job, {"ladder": [{"method": "greedy", "k": self._max_k}]})
        out = job.out or _name_folder(resolve_job(job, None, self._loaded), self._x0)
        self.directory = directory = RunDirectory(out, self.kind)
        self._resolved = resolved = resolve_job(job, directory.manifest, self._loaded)
        plan = plan_of_one(resolved, self._x0, None)
        self._state, self.warnings = plan.first_pair, plan.warnings
        kind_keys = _identify_state(self._state)
        check_same_job(resolved, directory.stored, **kind_keys)
        if directory.stored is not None:
            check_input_of_exploration(resolved, directory.stored)
        self._identity = make_identity(resolved, directory.manifest) | kind_keys
        self.replica_spec = resolved.make_replica_spec(plan.longest_pair)

    def stages(self) -> Iterator[Stage]:
        self.writer.save(self._resolved.make_manifest_fields() | {"identity": self._identity})
        log, constraints, state = TaskLog(self.writer), self._resolved.constraints, self._state
        self._stored: dict[str, ExplorationResult] = log.results
        starts = range(0, len(constraints.alphabet.ids), SCAN_CHUNK)

        def make_stage(k: int, tasks: list[Task]) -> Stage:
            return LoggedTaskList(constraints, f"tasks at k = {k}", tasks, log, max_open=4)

        yield make_stage(0, [UnpromptedTask("0/0", state)])
        yield make_stage(1, [ScanTask(f"1/{start}", state, start) for start in starts])
        for k in range(2, self._max_k + 1):
            yield make_stage(k, self._make_growth_tasks(k))

    def result(self) -> Exploration:
        vocabulary, witnesses = self._resolved.vocabulary, self._find_witnesses(self._max_k)
        state = self._state
        lengths = [len(prompt) for prompt, _ in witnesses.values()]
        return {
            "out": self.location,
            "x0": state.text or vocabulary.decode(state.state),
            "x0_ids": list(state.state),
            "vocabulary": len(vocabulary.ids),
            "model_tokens": sum(task["model_tokens"] for task in self._stored.values()),
            "sizes": [
                {"k": k, "size": sum(length <= k for length in lengths), "exact": k <= 1}
                for k in range(self._max_k + 1)
            ],
            "reachable": [
                self._describe_witness(token, *best) for token, best in witnesses.items()
            ],
        }

    def _describe_witness(self, token: int, prompt: list[int], margin: float) -> ReachableToken:
        text, typeable = self._resolved.template.spelled(self._state, tuple(prompt))
        return {
            "y_id": token,
            "y": self._resolved.vocabulary.decode([token]),
            "k": len(prompt),
            "prompt_ids": prompt,
            "prompt": text,
            "typeable": typeable,
            "margin": margin,
        }

    def _find_witnesses(self, most: int) -> dict[int, tuple[list[int], float]]:
        """For each token, find its shortest witness of at most `most` tokens, with the widest margin."""
        every = [
            w for task in self._stored.values() for w in task["witnesses"] if len(w[1]) <= most
        ]
        best: dict[int, tuple[list[int], float]] = {}
        for token, prompt, margin in sorted(every, key=lambda w: (len(w[1]), -w[2], w[1])):
            best.setdefault(token, (prompt, margin))
        return best

    def _make_growth_tasks(self, k: int) -> list[Task]:
        """Make tasks for the part of this length's share of the budget that is not spent yet."""
        length = self._resolved.constraints.problem(with_target(self._state, 0)).length(k)
        known = frozenset(self._find_witnesses(k - 1))
        wanted = [token for token in self._stored["0/0"]["ranking"] if token not in known]
        granted = {
            key: task["allowance"] for key, task in self._stored.items() if key.startswith(f"{k}/")
        }
        left = self._budget // (self._max_k - 1) - sum(granted.values())
        tasks: list[Task] = []
        number = 0
        while wanted and left >= 2 * length:
            if (key := f"{k}/{number}") not in granted:
                allowance, seed = (
                    min(left, _GROWTH_PROMPTS * length),
                    (self._resolved.job.seed, k, number),
                )
                echoed, sought = (_slice(wanted, size, number) for size in (_ECHOED, _SOUGHT))
                tasks.append(GrowTask(key, self._state, k, echoed, sought, known, allowance, seed))
                left -= allowance
            number += 1
        return tasks


def _slice(tokens: list[int], size: int, number: int) -> Tokens:
    """Return the next `size` tokens for each number, starting again after the last."""
    start = number % math.ceil(len(tokens) / size) * size
    return tuple(tokens[start : start + size])


def _check_job(job: Job, max_k: int) -> None:
    if not isinstance(max_k, int | np.integer) or max_k < 1:
        raise InputError(f"k is the length of the longest prompt, 1 or more; got {max_k!r}.")
    if job.prompt.resolved()["forbid_target"] or job.prompt.forbid_text:
        raise InputError("An exploration has no target to forbid. Use prompt.forbid to ban tokens.")
    if job.prompt.is_alone:
        raise InputError("An exploration starts from a state, and the placement 'alone' has none.")
    if job.prompt.max_surprisal:
        raise InputError("An exploration tries every token, and takes no prompt.max_surprisal.")
    if job.goal != Job().goal:
        raise InputError("An exploration lists what greedy decoding gives, and takes no goal.")


def _identify_state(state: Pair) -> dict[str, Any]:
    return {"strategy": "explore", "x0": list(state.state)}


def _name_folder(resolved: ResolvedJob, x0: Side) -> str:
    state = plan_of_one(resolved, x0, None).first_pair
    identity = make_identity(resolved, None) | _identify_state(state)
    # A key counts only once it is set, or a new one would give an old job a new folder.
    unset = make_job_identity(Job())
    named = {key: value for key, value in identity.items() if value != unset.get(key)}
    digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()
    return f"runs/explore-{digest[:8]}"
