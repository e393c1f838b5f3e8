"""Many small sweeps on one pool of replicas, stopped where a test wants."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from actors.session import Session
from actors.sweep import sweep
from sweeper import RunError, open_run
from sweeper.planning.request import make_request
from sweeper.work.sweep import Sweep


def sweep_once(job, loader):
    with Session(loader) as session:
        return sweep(make_request(job, {}), session)


@contextmanager
def sweeping(loader=None):
    """Gives `run(job or folder, out, stop_after attempts, **overrides)`."""
    with Session(loader) as session:

        def run(job, out=None, stop_after=None, **overrides):
            request = make_request(job, overrides | ({"out": out} if out else {}))
            if stop_after is None:
                return sweep(request, session)
            finish, taken = Sweep.finish, []

            def stopping(workload, key, value):
                if len(taken) < stop_after:
                    taken.append(key)
                    finish(workload, key, value)
                else:
                    session.stop.set()

            with patch.object(Sweep, "finish", stopping), pytest.raises(RunError, match="Stopped"):
                sweep(request, session)
            session.stop.clear()
            return open_run(request.job.out)

        run.session = session
        yield run


def attempts_of(run):
    """Without the columns that only number the pairs."""
    return set(map(repr, run.attempts().drop("row", "order").rows()))


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
