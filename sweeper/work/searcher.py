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

from sweeper.core.engine import Engine
from sweeper.core.errors import InputError
from sweeper.job.config import Job
from sweeper.job.jobfile import load_job
from sweeper.model.in_memory import Borrowed
from sweeper.model.loading import EngineLoader
from sweeper.pairs import objects
from sweeper.planning import advice
from sweeper.planning.plan import Side, plan_of_one
from sweeper.planning.request import Request, out_of
from sweeper.planning.setting import Setting, make_setting
from sweeper.work.in_process import InProcess
from sweeper.work.reach import Reach, reach_with

if TYPE_CHECKING:
    from sweeper.results.run import Run

log = logging.getLogger(__name__)

_LOADING_KEYS = ("revision", "dtype", "device", "gpus", "split", "engine")


class Searcher:
    """Searches in this process, with no Ray.

    `model` is a hub id, a folder, or a loaded transformers model with its `tokenizer`. Further
    keywords, here or in a call, are job keys, such as `budget=5_000` or `goal={"probability": 0.9}`.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **job: Any) -> None:
        self._keys, self._borrowed = job, None
        if not isinstance(model, str | os.PathLike):
            self._borrowed = Borrowed(model, tokenizer)
        elif tokenizer is not None:
            raise InputError("A tokenizer goes with a loaded model. One that is named has its own.")
        else:
            self._keys["model"] = model
        self._kept: tuple[EngineLoader, Engine] | None = None
        self._settings: tuple[object, Setting] | None = None
        self._advised: set[str] = set()
        self._setting({})

    def reach(
        self,
        x0: Side,
        y: Side | Sequence[Side],
        *,
        y_weights: Sequence[float] | None = None,
        **job: Any,
    ) -> Reach:
        """Find a short prompt that makes the model say `y` after `x0`, each as text or as ids.

        A list of texts, or of lists of ids, gives several targets, and `y_weights` their odds.
        """
        state, target = objects.columns_of(objects.plain(x0), objects.plain(y)).values()
        plan = plan_of_one(self._setting(job), state, target, objects.plain(y_weights))
        advice.give([line for line in plan.advice if line not in self._advised])
        self._advised.update(plan.advice)
        with self._engine(plan.setting, plan.longest_pair) as engine:
            return reach_with(engine, plan)

    def sweep(
        self,
        pairs: Any = None,
        *,
        out: str | os.PathLike[str] | None = None,
        progress: bool = True,
        **job: Any,
    ) -> "Run":
        """Search many pairs: (x0, y) tuples, dicts, a table or a file. With none, those of the job.

        `out` is a run folder, which the same call or `sweeper run` resumes. Without it, the run
        lasts as long as the object that is returned.
        """
        # Imported here, so that a single `reach` need not wait for them.
        from sweeper.work.opening import Opening
        from sweeper.work.sweeping import sweep_opened

        records, own = None, {} if out is None else {"out": out}
        if isinstance(pairs, str | os.PathLike):
            own["pairs.file"] = pairs
        elif pairs is not None:
            records, own["pairs.file"] = objects.records_of(pairs), objects.NAME
        with ExitStack() as stack:
            if self._job(job | own).out is None:
                own["out"] = scratch = tempfile.mkdtemp(prefix="sweeper-")
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            loaded = self._borrowed.loaded(for_a_run=True) if self._borrowed else None
            request = Request(self._job(job | own), loaded=loaded, records=records)
            workers, folder = InProcess(self._engine, progress), out_of(request.job)
            try:
                run = sweep_opened(Opening(request, folder), workers)
            except KeyboardInterrupt:
                stack.pop_all()
                log.warning("What was finished is stored. To go on, give out=%r.", folder)
                raise
            weakref.finalize(run, stack.pop_all().close)
        if failed := (status := run.status())["failed"]:
            log.warning("%d pair(s) failed. The first: %s", failed, status["failures"][0]["error"])
        return run

    def close(self) -> None:
        """Let go of a model that was given by name. Another call would load it again."""
        if self._kept is not None:
            (_, engine), self._kept = self._kept, None
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, overrides: Mapping[str, Any]) -> Job:
        if "model" in overrides:
            raise InputError("A Searcher has one model. Make another Searcher for another.")
        job = load_job(self._keys, _dotted(overrides))
        if self._borrowed is None:
            return job
        own = self._borrowed.job_keys()
        for key in job.model_fields_set.intersection(_LOADING_KEYS):
            if getattr(job, key) not in (own.get(key), "auto", "torch"):
                raise InputError(f"'{key}' says how to load a model, and this one is loaded.")
        return job.model_copy(update=own)

    def _setting(self, overrides: Mapping[str, Any]) -> Setting:
        """The last one is kept: making it reads the whole vocabulary."""
        job = self._job(overrides)
        loaded = self._borrowed.loaded(for_a_run=False) if self._borrowed else None
        own: Any = loaded.tokenizer if loaded else None
        key = (job, loaded and (loaded.facts, len(own), own.chat_template, own.special_tokens_map))
        if self._settings is None or self._settings[0] != key:
            self._settings = key, make_setting(job, None, loaded)
        return self._settings[1]

    @contextmanager
    def _engine(self, setting: Setting, fixed: int) -> Iterator[Engine]:
        if self._borrowed is not None:
            with self._borrowed.engine() as engine:
                yield engine
            return
        loader = replace(setting.loader(fixed, setting.job.gpus), prepares=False)
        if loader.engine == "auto":  # vLLM would start afresh for each longer pair
            loader = replace(loader, engine="torch")
        if self._kept is None or not self._kept[0].covers(loader):
            self.close()
            self._kept = loader, loader()[0]
        yield self._kept[1]


def _dotted(keys: Mapping[str, Any]) -> dict[str, Any]:
    """So that a call's `prompt={...}` adds to the Searcher's, and does not drop its bans."""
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
    y: Side | Sequence[Side],
    *,
    y_weights: Sequence[float] | None = None,
    tokenizer: Any = None,
    **job: Any,
) -> Reach:
    """`Searcher.reach`, for a model that is needed only once."""
    with Searcher(model, tokenizer, **job) as searcher:
        return searcher.reach(x0, y, y_weights=y_weights)
