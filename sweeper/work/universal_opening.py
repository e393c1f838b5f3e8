"""From a request to a search for universal prompts that is ready to work."""

import logging
from collections.abc import Mapping

import numpy as np
import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.job.config import LONGEST_FAST_K, Job
from sweeper.job.jobfile import load_job
from sweeper.job.record import stored_identity
from sweeper.planning.growth import keeping_rows
from sweeper.planning.plan import plan_from_source, targets_of
from sweeper.planning.request import Request, out_of
from sweeper.planning.setting import Setting, make_setting
from sweeper.planning.stored_ids import plan_again
from sweeper.results.universal import DIRECTORY
from sweeper.search.fast import rungs
from sweeper.store.columns import to_parquet
from sweeper.store.destination import Destination
from sweeper.store.folder import open_folder
from sweeper.store.manifest import ENCODING_VERSION, DifferentJob, read_manifest
from sweeper.store.stored import StoredRun
from sweeper.store.writer import Writer

log = logging.getLogger(__name__)

DEFAULT_HOLDOUT = 0.3
_SHAPES_THE_INPUT = ("model", "bos", "prompt.placement", "prompt.template", "prompt.chat_options")


class UniversalOpening:
    """Making one does every check and changes nothing."""

    def __init__(self, request: Request, holdout: float | None) -> None:
        job, out = request.job, out_of(request.job)
        if job.prompt.is_alone:
            raise InputError("A universal prompt needs states, and the placement 'alone' has none.")
        if (there := read_manifest(open_folder(out))) and there["kind"] == "sweep":
            out = f"{out.rstrip('/')}/{DIRECTORY}"
        self.destination = Destination(out, "universal")
        target, origin = self.destination.stored, request.origin
        basis = target or origin
        if holdout is None:
            holdout = (basis.manifest["identity"] if basis else {}).get("holdout", DEFAULT_HOLDOUT)
        if not 0 <= holdout < 1:
            raise InputError(f"--holdout is a share, from 0 to below 1; got {holdout:g}.")
        self._holdout: float = holdout
        self._budget = job.budget or (target.manifest["budget"] if target else None)
        # A sweep's budget is for a pair, and has no bearing here.
        stored = {**basis.manifest, "budget": None} if basis else None
        self.setting = make_setting(_without_ladder(job), stored)
        self._own = {"targets": targets_of(job), "holdout": holdout}
        self._own |= {"budget": self._budget, "tries": None}
        if origin is not None:
            _check_inputs_fit(self.setting, origin)
        self.setting.check_resumes(target, **self._own)
        if basis is None or (target is None and request.reads_source):
            self.plan, self._encoding = plan_from_source(self.setting), ENCODING_VERSION
        else:
            reads_source = origin is None or request.reads_source
            self.plan, self._encoding = plan_again(
                self.setting, basis, reads_source, target is None
            )
        if target is not None:
            self.plan = keeping_rows(self.plan, target)
            if (had := target.pairs("row").height) != self.plan.pair_count:
                change = f"pairs was {had:,} rows and is now {self.plan.pair_count:,}"
                raise DifferentJob(target.folder, change)

    def save(self, writer: Writer, ranked: Mapping[Tokens, list[int]]) -> None:
        setting, pairs = self.setting, None
        if self.destination.stored is None:
            pairs = to_parquet(_split(self.plan.pairs(ranked), self._holdout, setting.job.seed))
        own = {
            "identity": setting.identity(self.destination.manifest) | self._own,
            "lengths": [0, *rungs(setting.job.longest_fast_k)],
            "budget": self._budget,
            "encoding": self._encoding,
            "dataset_commit": self.plan.dataset_commit,
        }
        writer.save(setting.description() | own, pairs)


def _check_inputs_fit(setting: Setting, origin: StoredRun) -> None:
    """A folder holds its pairs as token ids, already laid out around the prompt."""
    theirs, ours = stored_identity(origin.manifest), setting.identity(origin.manifest)
    for key in _SHAPES_THE_INPUT:
        if theirs[key] != ours[key]:
            raise InputError(
                f"The pairs of {origin.folder} were made with another '{key}'. To change that, "
                "start from a job file, or from flags alone."
            )


def _without_ladder(job: Job) -> Job:
    if job.ladder or job.strategy != "fast":
        log.warning("Universal prompts have a search of their own; the job's ladder is not used.")
    longest = max(rung.k for rung in job.ladder) if job.ladder else job.longest_fast_k
    return load_job(
        job, {"strategy": "fast", "max_k": min(longest, LONGEST_FAST_K), "budget": None}
    )


def _split(pairs: pl.DataFrame, share: float, seed: int) -> pl.DataFrame:
    """Whole states are held out, and their targets have no say in which."""
    states = pairs["state_id"].unique().sort()
    if share and len(states) < 2:
        raise InputError("All pairs have the same state, so none can be held out. Add --holdout 0.")
    count = min(max(1, round(share * len(states))), len(states) - 1) if share else 0
    drawn = states.gather(np.random.default_rng([seed, 3]).permutation(len(states))[:count])
    return pairs.with_columns(held_out=pl.col("state_id").is_in(drawn.implode()))
