"""Fetching ahead, and a hub or a mount that stalls or fails."""

import errno
import sys

import pytest
import transformers

from sweeper import InputError, open_run
from sweeper.model import hub as hubs
from sweeper.model.files import ModelSource
from sweeper.model.source import load_model
from tests import mock_hub
from tests.support import SWEEPER, write_pairs


@pytest.fixture
def hub(tiny, tmp_path, family):
    with mock_hub.serving(tiny) as served:
        family.environment |= {"HF_ENDPOINT": served.url, "HF_HOME": str(tmp_path / "cache")}
        family.environment |= {"HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        family.environment.pop("HF_HUB_CACHE", None)
        yield served


@pytest.mark.lengthy
def test_what_was_fetched_through_failures_runs_while_the_hub_hangs(hub, tmp_path, family):
    flags = ("--model", mock_hub.NAME, "--pairs", write_pairs(tmp_path / "p.jsonl", 3))
    hub.failures = {"": 1, "model.safetensors": 1}
    fetched = family.run(*SWEEPER, "fetch", *flags)
    assert (fetched.returncode, any(hub.failures.values())) == (0, False), fetched.stderr
    assert f"{mock_hub.NAME} is ready, at {mock_hub.COMMIT[:12]}" in fetched.stdout

    hub.hangs, hub.requests = True, []
    done = family.run(*SWEEPER, "run", *flags, "--budget", 200, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert "The hub does not answer" in done.stderr
    assert set(hub.requests) == {"/"}
    assert open_run(tmp_path / "run").manifest["model"]["revision"] == mock_hub.COMMIT
    assert mock_hub.COMMIT[:12] in family.run(*SWEEPER, "fetch", tmp_path / "run").stdout


def test_a_silent_hub_and_an_empty_cache_name_the_remedy(hub, family):
    hub.hangs = True
    code = "from sweeper.model import hub; hub.PAUSES = (); from jobs.cli import main; main()"
    done = family.run(sys.executable, "-c", code, "plan", "--model", mock_hub.NAME)
    assert done.returncode == 2
    assert "sweeper fetch" in done.stderr


def test_a_fetched_dataset_is_read_from_the_cache(tiny, tmp_path, family):
    (folder := tmp_path / "texts").mkdir()
    (folder / "train.txt").write_text("the sky is blue and the grass is green\n")
    family.environment["HF_DATASETS_CACHE"] = str(tmp_path / "cache")
    done = family.run(*SWEEPER, "fetch", "--model", tiny, "--set", f"pairs.dataset.path={folder}")
    assert done.returncode == 0, done.stderr
    assert list((tmp_path / "cache").rglob("*train.arrow"))


@pytest.mark.parametrize(("number", "tries"), [(errno.ESTALE, 3), (errno.EACCES, 1)])
def test_only_a_passing_error_of_the_mount_is_retried(tiny, monkeypatch, number, tries):
    load, calls = transformers.AutoConfig.from_pretrained, []

    def flaky(*arguments, **options):
        calls.append(1)
        if len(calls) < 3:
            raise OSError(number, "the mount says no")
        return load(*arguments, **options)

    monkeypatch.setattr(hubs, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", flaky)
    if tries == 1:
        with pytest.raises(InputError, match="the mount says no"):
            load_model(ModelSource(tiny), "float32")
        assert len(calls) == 1
    else:
        assert load_model(ModelSource(tiny), "float32").config.model_type == "gpt2"
