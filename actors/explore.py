"""Runs an exploration on the replicas."""

import hashlib
import json
from typing import Any

from actors.cluster import check_outlives_job
from actors.session import Session
from sweeper.core.errors import InputError
from sweeper.core.rules import Pair
from sweeper.job.config import Job
from sweeper.job.jobfile import load_job
from sweeper.job.record import job_identity
from sweeper.planning import advice
from sweeper.planning.plan import plan_of_one
from sweeper.planning.setting import Setting, make_setting
from sweeper.planning.stored_ids import check_input_of_exploration
from sweeper.store.destination import Destination
from sweeper.work.explore import Exploration


def explore(job: Job, x0: str, max_k: int, budget: int | None) -> dict[str, Any]:
    """With no `out`, the folder is named after the job, so that the same command resumes."""
    if job.prompt.resolved()["forbid_target"] or job.prompt.forbid_text:
        raise InputError("An exploration has no target to forbid. Use prompt.forbid to ban tokens.")
    if job.prompt.is_alone:
        raise InputError("An exploration starts from a state, and the placement 'alone' has none.")
    if job.goal != Job().goal:
        raise InputError("An exploration lists what greedy decoding gives, and takes no goal.")
    lengths = [{"method": "greedy", "k": max_k}]  # a ladder that only says how long prompts get
    job = load_job(job, {"ladder": lengths})
    out = job.out or _folder_named_after(make_setting(job), x0)
    check_outlives_job(out)
    destination = Destination(out, "explore")
    setting = make_setting(job, destination.manifest)
    plan = plan_of_one(setting, x0, None)
    state = plan.first_pair
    setting.check_resumes(destination.stored, **_own_identity(state))
    if destination.stored is not None:
        check_input_of_exploration(setting, destination.stored)
    with Session() as session:
        session.prepare(setting, plan.longest_pair)
        advice.give(plan.advice)
        with destination.writing(job.runtime.store_retry_seconds, session.stop) as writer:
            identity = setting.identity(destination.manifest) | _own_identity(state)
            writer.save({**setting.description(), "identity": identity})
            exploration = Exploration(setting, state, max_k, budget or job.budget, writer)
            for k, stage in exploration.stages():
                session.run(stage, f"tasks at k = {k}", writer.lease, most_slots=4)
    return {"out": out, **exploration.result()}


def _own_identity(state: Pair) -> dict[str, Any]:
    return {"strategy": "explore", "x0": list(state.state)}


def _folder_named_after(setting: Setting, x0: str) -> str:
    identity = setting.identity(None) | _own_identity(plan_of_one(setting, x0, None).first_pair)
    # A key counts only once it is set, or a new one would give an old job a new folder.
    unset = job_identity(Job())
    named = {key: value for key, value in identity.items() if value != unset.get(key)}
    return (
        f"runs/explore-{hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:8]}"
    )
