"""Runs a study on one Ray, model by model. A run that fails does not stop the others."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from actors.cluster import check_outlives_job
from actors.session import Session
from actors.sweep import opened
from sweeper.core.errors import InputError, RunError, Stopped
from sweeper.job.study import Variant
from sweeper.results.study import Study
from sweeper.work.opening import Opening
from sweeper.work.study import Roster
from sweeper.work.sweeping import sweep_opened

log = logging.getLogger(__name__)


def study(variants: Sequence[Variant], session: Session) -> Study:
    roster = Roster(variants)
    check_outlives_job(roster.out)
    roster.save()

    @contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Stopped:
            raise
        except (InputError, RunError) as error:
            log.warning("%s failed: %s", name, error)
            roster.note(name, str(error))

    for requests in roster.by_model():
        openings = {}
        for name, request in requests.items():
            with noting_failure(name):
                openings[name] = opened(request)
        for name in sorted(openings, key=lambda name: _demands(openings[name])):
            log.info("Run %s", name)
            with noting_failure(name):
                if failed := sweep_opened(openings.pop(name), session).status()["failed"]:
                    raise RunError(
                        f"{failed} pair(s) failed. Add --retry-failed to try them again."
                    )
    return roster.study()


def _demands(opening: Opening) -> tuple[str, int]:
    """An engine that was loaded for the longest input serves the shorter ones too."""
    return opening.setting.engine, -opening.setting.longest_input(opening.plan.longest_pair)
