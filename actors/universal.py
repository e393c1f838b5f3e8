"""Runs a search for universal prompts on the replicas."""

from actors.cluster import check_outlives_job
from actors.session import Session
from sweeper.planning import advice
from sweeper.planning.request import Request, out_of
from sweeper.results.universal import Universals
from sweeper.work.sweeping import ranked
from sweeper.work.universal import UniversalSearch
from sweeper.work.universal_opening import UniversalOpening


def universal(request: Request, holdout: float | None, session: Session) -> Universals:
    check_outlives_job(out_of(request.job))
    opening = UniversalOpening(request, holdout)
    setting, retry_seconds = opening.setting, request.job.runtime.store_retry_seconds
    session.prepare(setting, opening.plan.longest_pair)
    with opening.destination.writing(retry_seconds, session.stop) as writer:
        advice.give(opening.plan.advice)
        opening.save(writer, ranked(opening.plan, session, writer.lease))
        session.run(UniversalSearch(setting, writer).workload(), "lengths", writer.lease)
        return Universals(writer.run)
