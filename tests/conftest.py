import gc
import logging
import os
import sys
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests.support import models
from tests.support.helpers import ROOT, family_of_processes, logging_kept_as_it_is

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Commands and replicas then find the stand-in engines, and no test joins somebody's cluster.
os.environ["PYTHONPATH"] = str(ROOT)
os.environ.pop("RAY_ADDRESS", None)
# Tests share the cores, and a thread that spins while it waits would starve the one it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # The garbage collector would walk all that torch and transformers define, again and again.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps each file on one worker, and all tests of the shared Ray on the same one."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            group = "ray" if "shared_ray" in item.fixturenames else item.module.__name__
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def state_of_our_own(tmp_path_factory):
    """Runs note their paths there, and not in the home of whoever runs the tests."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a tiny random GPT-2."""
    return models.save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def shared_ray():
    """The one quiet Ray of the integration tests. Every `RayExecutor` joins it."""
    from actors import cluster

    with pytest.MonkeyPatch.context() as patch:
        from huggingface_hub.constants import HF_HOME

        patch.setenv("HF_HOME", HF_HOME)
        with cluster.private(cpus=2, gpus=0):
            yield


@pytest.fixture
def warnings(caplog, monkeypatch):
    """Gives what the library has warned of since it was last called."""
    monkeypatch.setattr(logging.getLogger("sweeper"), "propagate", True)

    def taken():
        lines = [
            record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING
        ]
        caplog.clear()
        return lines

    return taken


@pytest.fixture
def family():
    with family_of_processes() as processes:
        yield processes


@pytest.fixture
def ray_cli(monkeypatch, capsys):
    """Runs the command line in this process. It joins the shared Ray, or starts a private one."""
    from jobs.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sweeper", *map(str, arguments)])
        with logging_kept_as_it_is(), pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def cli(ray_cli):
    """Runs the command line in this process, with a `LocalExecutor` in place of Ray."""
    from sweeper.execution.local import LocalExecutor

    def run(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("actors.executor.RayExecutor", LocalExecutor)
            return ray_cli(*arguments)

    return run


@pytest.fixture
def blank_figures(monkeypatch):
    """Figures are built but saved as empty files, since rendering takes most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
