"""Searching from Python, with one model that stays loaded."""

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from sweeper.config.job import Job
from sweeper.config.job_file import load_job
from sweeper.config.record import check_code_is_asked_for, read_job
from sweeper.core.errors import InputError
from sweeper.core.problem import Bank
from sweeper.data.records import IN_MEMORY_NAME, is_ids, to_builtin, to_columns, to_records
from sweeper.execution.local import LocalExecutor
from sweeper.execution.progress import ProgressListener
from sweeper.experiments.base import Experiment, Result, run_experiment
from sweeper.experiments.reach import Reach, ReachExperiment
from sweeper.experiments.score import ScoreExperiment, read_prompts, tabulate_trials
from sweeper.model.in_memory import InMemoryModel, ModelDescription
from sweeper.planning import warnings
from sweeper.planning.plan import Plan
from sweeper.planning.planner import Side, plan_from_table, plan_of_one
from sweeper.planning.request import RunRequest, is_folder_name, make_request
from sweeper.planning.resolved_job import ResolvedJob, resolve_job
from sweeper.report.terminal import ProgressDisplay

if TYPE_CHECKING:
    from sweeper.results.audit import AuditFindings
    from sweeper.results.findings import Exploration
    from sweeper.results.transfer import TransferFindings
    from sweeper.results.universal import UniversalFindings
    from sweeper.run import Run

log = logging.getLogger(__name__)

_LOADING_KEYS = ("revision", "dtype", "device", "gpus", "split", "engine")
_HARDWARE_KEYS = ("engine", "device", "gpus", "split", "runtime", "trust_remote_code")
# A Searcher's budget is for one pair. As the whole of another kind of run's, it would starve that.
_NO_PAIR_BUDGET: dict[str, Any] = {"budget": None}

FolderName = str | os.PathLike[str]


class Searcher:
    """Searches in this process, with no Ray.

    `model` is a hub id, a folder, or a loaded transformers model with its `tokenizer`. Further
    keywords, here or in a call, are job keys, such as `budget=5_000` or `goal={"probability": 0.9}`.

    In each call, `progress` is True to show progress on stderr, False for none, or a function that
    is given a `Progress` about once a second. `out` is a run folder, which the same call resumes.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **job: Any) -> None:
        self._keys, self._in_memory = job, None
        if not isinstance(model, str | os.PathLike):
            self._in_memory = InMemoryModel(model, tokenizer)
        elif tokenizer is not None:
            raise InputError("A tokenizer goes with a loaded model. One that is named has its own.")
        else:
            self._keys["model"] = model
        borrow_engine = self._in_memory.engine if self._in_memory else None
        self._executor = LocalExecutor(borrow_engine, starts_quickly=True)
        self._last_resolved: tuple[object, ResolvedJob] | None = None
        self._bank: tuple[object, Bank | None] = None, None
        """The last one that `reach` learnt, after all that it depends on."""
        self._warned: set[str] = set()
        self._resolve_job({})

    def reach(
        self,
        x0: Side,
        y: Side | Sequence[Side] | None = None,
        *,
        y_weights: Sequence[float] | None = None,
        choices: Sequence[str] | None = None,
        witnesses: int = 1,
        **job: Any,
    ) -> Reach:
        """Find a short prompt that makes the model say `y` after `x0`, each as text or as ids.

        A list of texts, or of lists of ids, gives several targets, and `y_weights` their odds. With
        `choices`, `y` need only be the likeliest of those. Under a judge, it may be left out.
        `witnesses` is how many different prompts to look for, within the one budget.
        """
        plan = self._plan_pair(x0, y, y_weights, choices, job)
        constraints, loaded = plan.resolved.constraints, self._in_memory
        key = (plan.resolved.facts, plan.resolved.dtype, loaded and loaded.describe_state())
        bank_key = (*key, constraints.layout, constraints.alphabet.ids.tobytes())
        experiment = ReachExperiment(
            plan, self._bank[1] if self._bank[0] == bank_key else None, witnesses
        )
        outcome = self._run(experiment, progress=False)
        if experiment.bank is not None:
            self._bank = bank_key, experiment.bank
        return outcome

    def score(
        self,
        prompt: Any,
        x0: Any = None,
        y: Any = None,
        *,
        y_weights: Any = None,
        choices: Any = None,
        run: "Run | FolderName | None" = None,
        **job: Any,
    ) -> Any:
        """Judge a prompt of your own on a pair, as text or as ids. Returns a `Trial`.

        Or give a table of pairs with a column `prompt` or `prompt_ids`, and get a Polars frame back.
        With a `run`, the goal and the placement are that run's, and not this Searcher's.
        """
        if run is not None:
            stored = read_job(_reopen(run).stored.manifest)
            keys = _flatten_sections(stored.model_dump(include={"prompt", "goal", "bos"}))
            ours = self._override_judge(job) | _flatten_sections(job)
            job = keys | ours
            check_code_is_asked_for(self._load_job(job), ours)
        # What a search may spend, and the room for its longest prompt, play no part here.
        job = {**job, "strategy": "fast", "max_k": 1, "budget": None, "limit": None}
        if x0 is not None:
            plan = self._plan_pair(x0, y, y_weights, choices, job)
            if not isinstance(given := to_builtin(prompt), str) and not is_ids(given):
                raise InputError(
                    f"The prompt should be text or a list of token ids; got {given!r:.60}."
                )
            return self._run(ScoreExperiment(plan, [given]), progress=False)[0]
        is_file = isinstance(prompt, str | os.PathLike)
        resolved = self._resolve_job(
            job | {"pairs": {"file": prompt if is_file else IN_MEMORY_NAME}}
        )
        plan = plan_from_table(resolved, None if is_file else to_records(prompt), keeps_all=True)
        return tabulate_trials(plan, self._run(ScoreExperiment(plan, read_prompts(plan)), False))

    def sweep(
        self,
        pairs: Any = None,
        *,
        out: FolderName | None = None,
        progress: bool | ProgressListener = True,
        **job: Any,
    ) -> "Run":
        """Search many pairs: (x0, y) tuples, dicts, a table or a file. With none, those of the job.

        `sweeper run` resumes `out` too. Without it, the run lasts as long as the returned object.
        """
        # Each kind is imported when it is used, so that a single `reach` need not wait for them.
        from sweeper.experiments.sweep import SweepExperiment
        from sweeper.run import open_run

        with self._make_request(pairs, out, job) as (request, cleanup):
            run = open_run(self._run(SweepExperiment(request), progress))
            weakref.finalize(run, cleanup.pop_all().close)
        if failed := (status := run.status())["failed"]:
            log.warning("%d pair(s) failed. The first: %s", failed, status["failures"][0]["error"])
        return run

    def audit(
        self,
        run: "Run | FolderName",
        sample: int = 50,
        factor: float = 10,
        *,
        progress: bool | ProgressListener = True,
        **job: Any,
    ) -> "AuditFindings":
        """Search a `sample` of a finished run's pairs again, with `factor` times its budget.

        Returns what `sweeper audit --json` prints. The goal, the prompt settings and the budget are
        the run's own; only the model and the hardware are this Searcher's.
        """
        from sweeper.experiments.audit import AuditExperiment

        overrides = self._override_run(job)
        experiment = AuditExperiment(
            _reopen(run), sample, factor, overrides, self._identify_model()
        )
        return self._run(experiment, progress)

    def transfer(
        self, run: "Run | FolderName", *, progress: bool | ProgressListener = True, **job: Any
    ) -> "TransferFindings":
        """Try a finished run's witnesses, as text, on this Searcher's model.

        Returns an item of what `sweeper transfer --json` prints, and stores it with the run.
        """
        from sweeper.experiments.transfer import TransferExperiment

        overrides = self._override_run(job)
        return self._run(
            TransferExperiment(_reopen(run), overrides, self._identify_model()), progress
        )

    def universal(
        self,
        pairs: Any = None,
        holdout: float | None = None,
        *,
        out: FolderName | None = None,
        progress: bool | ProgressListener = True,
        **job: Any,
    ) -> "UniversalFindings":
        """Find, for each length, one prompt that reaches as many of the pairs as it can.

        Returns what `sweeper universal --json` prints. `holdout` is the share of states that the
        search does not see, 0.3 for a new run. A `budget` is for one length, and all pairs together.
        `pairs` may be a sweep's `Run` or folder, which then gives the whole job and holds the result.
        """
        from sweeper.experiments.universal import UniversalExperiment
        from sweeper.results.universal import open_sweep_around
        from sweeper.run import Run

        sweep = pairs.location if isinstance(pairs, Run) else pairs
        if isinstance(sweep, str | os.PathLike) and is_folder_name(sweep):
            overrides = self._override_run(job) | ({} if out is None else {"out": out})
            request = replace(
                make_request(sweep, overrides, "universal"), loaded=self._identify_model()
            )
            universals = self._run(UniversalExperiment(request, holdout), progress)
            return universals.summarise(open_sweep_around(universals))
        with self._make_request(pairs, out, _NO_PAIR_BUDGET | job) as (request, _):
            universals = self._run(UniversalExperiment(request, holdout), progress)
            findings = universals.summarise(open_sweep_around(universals))
        return findings if self._keeps_folder(out) else {**findings, "out": None}

    def explore(
        self,
        x0: Side,
        k: int = 4,
        *,
        out: FolderName | None = None,
        progress: bool | ProgressListener = True,
        **job: Any,
    ) -> "Exploration":
        """Find every next token that one-token prompts reach after `x0`, and more with up to `k`.

        Returns what `sweeper explore --json` prints. A `budget` is for all lengths above 1 together.
        """
        from sweeper.experiments.explore import ExploreExperiment

        with self._make_request(None, out, _NO_PAIR_BUDGET | job) as (request, _):
            state, _ = to_columns(to_builtin(x0), "").values()
            experiment = ExploreExperiment(request.job, state, k, loaded=request.loaded)
            findings = self._run(experiment, progress)
        return findings if self._keeps_folder(out) else {**findings, "out": None}

    def close(self) -> None:
        """Let go of a model that was given by name. Another call would load it again."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plan_pair(
        self, x0: Any, y: Any, weights: Any, choices: Any, job: Mapping[str, Any]
    ) -> Plan:
        resolved = self._resolve_job(job)
        if y is None and not resolved.judge:
            raise InputError("Give the target y. Only a goal with a judge needs none.")
        state, target = to_columns(to_builtin(x0), "" if y is None else to_builtin(y)).values()
        plan = plan_of_one(resolved, state, target, to_builtin(weights), to_builtin(choices))
        warnings.log_all([line for line in plan.warnings if line not in self._warned])
        self._warned.update(plan.warnings)
        return plan

    def _run(self, experiment: Experiment[Result], progress: bool | ProgressListener) -> Result:
        if callable(progress):
            self._executor.progress = progress
        elif isinstance(progress, bool):
            self._executor.progress = ProgressDisplay() if progress else None
        else:
            raise InputError(f"progress should be True, False or a function; got {progress!r:.60}.")
        return run_experiment(experiment, self._executor)

    @contextmanager
    def _make_request(
        self, pairs: Any, out: FolderName | None, job: Mapping[str, Any]
    ) -> Iterator[tuple[RunRequest, ExitStack]]:
        """Give a call's request, and the stack that deletes its folder if that is a temporary one."""
        records, keys = None, dict(job) | ({} if out is None else {"out": out})
        if isinstance(pairs, str | os.PathLike):
            keys["pairs.file"] = pairs
        elif pairs is not None:
            records, keys["pairs.file"] = to_records(pairs), IN_MEMORY_NAME
        with ExitStack() as cleanup:
            if self._load_job(keys).out is None:
                keys["out"] = scratch = tempfile.mkdtemp(prefix="sweeper-")
                cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            request = RunRequest(
                self._load_job(keys), loaded=self._identify_model(), records=records
            )
            try:
                yield request, cleanup
            except KeyboardInterrupt:
                cleanup.pop_all()
                log.warning("What was finished is stored. To go on, give out=%r.", request.job.out)
                raise

    def _override_run(self, job: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keys that replace a stored run's: the model, the hardware and the call's own."""
        ours = self._load_job(job)
        names = {"model", *_HARDWARE_KEYS, *ours.model_fields_set.intersection(_LOADING_KEYS)}
        return ours.model_dump(include=names) | self._override_judge(job) | _flatten_sections(job)

    def _override_judge(self, job: Mapping[str, Any]) -> dict[str, Any]:
        """A folder cannot ask for its judge, and a function may have no module, so ours stands in."""
        ours = self._load_job(job)
        keys = {"goal.judge": ours.goal.judge, "search_path": ours.search_path}
        return {key: value for key, value in keys.items() if value is not None}

    def _keeps_folder(self, out: FolderName | None) -> bool:
        return bool(out or self._keys.get("out"))

    def _identify_model(self) -> ModelDescription | None:
        """Return a loaded model's facts with its fingerprint, as a stored run needs them."""
        return self._in_memory.loaded(for_a_run=True) if self._in_memory else None

    def _resolve_job(self, overrides: Mapping[str, Any]) -> ResolvedJob:
        # The last one is kept, because making it reads the whole vocabulary.
        job = self._load_job(overrides)
        loaded = self._in_memory.loaded(for_a_run=False) if self._in_memory else None
        key: tuple[object, ...] = (job,)
        if loaded is not None:
            tokenizer = loaded.tokenizer
            key += (loaded.facts, len(tokenizer), tokenizer.chat_template)
            key += (tokenizer.special_tokens_map,)
        if self._last_resolved is None or self._last_resolved[0] != key:
            self._last_resolved = key, resolve_job(job, None, loaded)
        return self._last_resolved[1]

    def _load_job(self, overrides: Mapping[str, Any]) -> Job:
        if "model" in overrides:
            raise InputError("A Searcher has one model. Make another Searcher for another.")
        job = load_job(self._keys, _flatten_sections(overrides))
        if self._in_memory is None:
            return job
        loaded_keys = self._in_memory.job_keys()
        for key in job.model_fields_set.intersection(_LOADING_KEYS):
            if getattr(job, key) not in (loaded_keys.get(key), "auto", "torch"):
                raise InputError(f"'{key}' says how to load a model, and this one is loaded.")
        return job.model_copy(update=loaded_keys)


def _reopen(run: "Run | FolderName") -> "Run":
    """Open a run's folder, which may have changed since a Run was opened."""
    from sweeper.run import Run, open_run

    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(f"This needs a Run or its folder, not {type(run).__name__}.")
    return open_run(run.location if isinstance(run, Run) else run)


def _flatten_sections(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Turn sections into dotted keys, so that a call's `prompt={...}` keeps the Searcher's bans."""
    dotted: dict[str, Any] = {}
    for key, value in keys.items():
        if key in ("prompt", "goal", "runtime") and isinstance(value, Mapping):
            dotted |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            dotted[key] = value
    return dotted


def reach(
    model: Any,
    x0: Side,
    y: Side | Sequence[Side] | None = None,
    *,
    y_weights: Sequence[float] | None = None,
    choices: Sequence[str] | None = None,
    witnesses: int = 1,
    tokenizer: Any = None,
    **job: Any,
) -> Reach:
    """`Searcher.reach`, for a model that is needed only once."""
    with Searcher(model, tokenizer, **job) as searcher:
        return searcher.reach(x0, y, y_weights=y_weights, choices=choices, witnesses=witnesses)
