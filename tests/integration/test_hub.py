"""Fetching ahead, and a hub or a mount that stalls or fails."""

import errno
import os
import threading

import datasets
import pytest
import torch
import transformers
from huggingface_hub import HfFileSystem, constants, file_download, hf_api

from sweeper import InputError, Searcher
from sweeper.config.job import Dataset, Pairs
from sweeper.data.corpus import open_corpus
from sweeper.data.hf_datasets import fetch_dataset, resolve_dataset
from sweeper.model import hub as hubs
from sweeper.model.pretrained import fetch_weights, load_model
from sweeper.model.source import ModelSource
from sweeper.store.folder import open_folder
from tests.support import mock_hub, models


@pytest.fixture
def hub_here(tiny, tmp_path, monkeypatch):
    """The mock, as the hub of this very process, with empty caches."""
    with mock_hub.serving(tiny) as served:
        files = served.url + "/{repo_id}/resolve/{revision}/{filename}"
        for owner, name, value in [
            (constants, "ENDPOINT", served.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", files),
            (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
            (constants, "HF_HUB_OFFLINE", False),
            (hf_api.api, "endpoint", served.url),
            (datasets.config, "HF_ENDPOINT", served.url),
            (datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "datasets" / "downloads"),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "S3_DATASETS_BUCKET_PREFIX", served.url + "/counted"),
            (datasets.config, "USE_PARQUET_EXPORT", False),
            (hubs, "HUB", type(hubs.HUB)()),
            (hubs, "PAUSES", ()),
        ]:
            monkeypatch.setattr(owner, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
    HfFileSystem.clear_instance_cache()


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


OLD, NEW = "1" * 40, "2" * 40
TWO_CONFIGURATIONS = b"""---
configs:
- {config_name: prose, data_files: train.txt, default: true}
- {config_name: verse, data_files: verse.txt}
---
"""


def dataset(**keys):
    return Dataset(path=mock_hub.DATASET, **keys)


def rows_of(**keys):
    return [row for rows in open_corpus(Pairs(dataset=dataset(**keys)))[1]() for row in rows]


def test_a_run_records_its_data_sets_commit_and_grows_from_it(hub_here, tiny, tmp_path):
    texts = {OLD: models.corpus(), NEW: models.corpus().upper()}
    hub_here.commits = {commit: {"train.txt": text.encode()} for commit, text in texts.items()}
    for commit, states in ((OLD, 2), (NEW, 3)):
        hub_here.branches = {"main": commit}
        pairs = {"dataset": {"path": mock_hub.DATASET}, "lengths": [6], "states": states}
        run = Searcher(tiny, pairs=pairs, budget=100).sweep(out=tmp_path / "run", progress=False)
        assert (run.manifest["dataset_commit"], run.status()["pairs"]) == (OLD, states)
    assert not any(text.isupper() for text in run.pairs()["x0"])


@pytest.mark.parametrize("is_silent", [False, True], ids=["offline", "silent"])
@pytest.mark.parametrize("card", [{}, {"README.md": TWO_CONFIGURATIONS}], ids=["bare", "card"])
def test_a_data_set_is_read_at_its_commit_or_refused(hub_here, monkeypatch, card, is_silent):
    files = {**card, "verse.txt": b"a verse\n"} if card else {}
    hub_here.commits = {
        commit: {**files, "train.txt": commit.encode()} for commit in (OLD, NEW, "3" * 40)
    }
    hub_here.branches = {"main": OLD, "next": NEW, "last": "3" * 40}
    assert (resolve_dataset(dataset()), rows_of(revision="last")) == (OLD, ["3" * 40])
    fetch_dataset(dataset(revision=OLD))
    fetch_dataset(dataset(revision="next"))
    with pytest.raises(InputError, match="Cannot load the dataset"):
        rows_of(revision="absent")
    assert not [path for path in hub_here.requests if path.startswith("/counted")]

    hub_here.failures, hub_here.requests = {"README.md": 99}, []
    hubs.HUB.forget()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not is_silent)
    assert [resolve_dataset(dataset(revision=name)) for name in (None, "next")] == [OLD, NEW]
    assert [rows_of(revision=name) for name in (None, OLD, "next", NEW)] == [
        [OLD],
        [OLD],
        [NEW],
        [NEW],
    ]
    for revision in ("last", "absent", "4" * 40):
        with pytest.raises(InputError, match=f"not in the cache at the revision.*fetch.*{OLD}"):
            rows_of(revision=revision)
    assert hub_here.requests == [f"/datasets/{mock_hub.DATASET}/resolve/main/README.md"] * is_silent


def test_no_other_cached_files_stand_in_for_those_asked_for(hub_here, monkeypatch):
    files = {"README.md": TWO_CONFIGURATIONS, "train.txt": b"some prose", "verse.txt": b"a verse"}
    hub_here.commits, hub_here.branches = {OLD: files}, {"main": OLD}
    fetch_dataset(dataset(name="verse"))
    hub_here.commits[NEW] = {"README.md": b"Nothing is here."}
    with pytest.raises(InputError, match="Cannot load the dataset"):
        rows_of(name="verse", revision=NEW)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert rows_of(name="verse") == ["a verse"]
    with pytest.raises(InputError, match="its default configuration"):
        rows_of()


def test_a_folder_has_no_commit(tmp_path):
    assert resolve_dataset(Dataset(path=str(tmp_path))) is None
    with pytest.raises(InputError, match="has no revision"):
        resolve_dataset(Dataset(path=str(tmp_path), revision="main"))


def test_a_model_with_no_safetensors_is_not_sent_for_conversion(hub_here, tmp_path, monkeypatch):
    model, asked = models.tiny_model(), []
    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.state_dict(), tmp_path / "old" / "pytorch_model.bin")
    hub_here.folder = tmp_path / "old"
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "")
    monkeypatch.setattr(
        transformers.modeling_utils, "auto_conversion", lambda name, **_: asked.append(name)
    )
    load_model(ModelSource(mock_hub.NAME, mock_hub.COMMIT), "float32")
    for thread in threading.enumerate():
        if "conversion" in thread.name:
            thread.join()
    assert asked == []


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (errno.ENOSPC, "the disk is full"),
        (errno.EDQUOT, "the disk is full"),
        (errno.EACCES, "the disk cannot be read or written"),
        (errno.EROFS, "the disk cannot be read or written"),
    ],
)
def test_a_fault_of_the_disk_is_named(hub_here, monkeypatch, number, message):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(InputError, match=f"weights of the model .*: {message}"):
        fetch_weights(ModelSource(mock_hub.NAME, mock_hub.COMMIT))


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_two_addresses_never_name_one_folder(scheme, monkeypatch):
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    for place in ("runs/a#1", "runs/a?k=1", "runs/a%20b", "runs/a ", "runs/b/../a", "runs#1/a"):
        with pytest.raises(InputError, match="the store would take it for"):
            open_folder(f"{scheme}://{place}")
    for place in ("runs", "runs/a b", "runs/100%", "runs/été/a=1"):
        assert str(open_folder(f"{scheme}://{place}/")) == f"{scheme}://{place}"
