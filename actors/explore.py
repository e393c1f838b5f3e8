"""Runs an exploration on the replicas."""

import hashlib
import json
from typing import Any

from actors.cluster import check_outlives_job
from actors.session import Session
from sweeper.core.errors import InputError
from sweeper.job.config import Job
from sweeper.job.jobfile import load_job
from sweeper.planning.setting import make_setting
from sweeper.store import manifest as manifests
from sweeper.store.writer import inspect_folder, writing
from sweeper.work.explore import Exploration


def explore(job: Job, x0: str, max_k: int, budget: int | None) -> dict[str, Any]:
    """With no `out`, the folder is named after the job, so that the same command resumes."""
    if job.prompt.resolved()["forbid_target"]:
        raise InputError("An exploration has no target to forbid. Use prompt.forbid to ban tokens.")
    lengths = [{"method": "greedy", "k": max_k}]  # a ladder that only says how long prompts get
    setting = make_setting(load_job(job, {"ladder": lengths}))
    state = setting.vocabulary.checked(x0, "The state x0", setting.vocabulary.encode_states)
    if problem := setting.objection(len(state) + 1):
        raise InputError(f"Cannot explore this state: {problem}.")

    def identity(stored: manifests.Manifest | None) -> dict[str, Any]:
        return {**setting.identity(stored), "strategy": "explore", "x0": list(state)}

    name = hashlib.sha256(json.dumps(identity(None)).encode()).hexdigest()[:8]
    out = job.out or f"runs/explore-{name}"
    check_outlives_job(out)
    folder, stored = inspect_folder(out)
    if stored is not None:
        manifests.check_kind(folder, stored, "explore")
        manifests.check_same_job(folder, stored, identity(stored))
    with Session(setting, len(state) + 1) as session:
        session.check()
        with writing(folder, stored, job.runtime.store_retry_seconds, session.stop) as writer:
            if stored is None:
                fields = {**setting.description(), "kind": "explore", "identity": identity(None)}
                writer.persist(lambda: manifests.write_manifest(folder, manifests.stamped(fields)))
            exploration = Exploration(setting, state, max_k, budget or job.budget, writer)
            for k, stage in exploration.stages():
                session.run(stage, f"tasks at k = {k}", writer.lease, most_slots=4)
    return {"out": out, **exploration.result()}
