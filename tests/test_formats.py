"""Run folders of every format open, resume, and take in new columns and identity keys."""

import json
import shutil
import threading

import polars as pl
import pytest

from sweeper import InputError, open_run
from sweeper.config import record
from sweeper.planning import resume, stored_model
from sweeper.store import attempt_log, columns
from sweeper.store.columns import digest, to_parquet
from sweeper.store.directory import RunDirectory
from tests.support import models
from tests.support.helpers import ROOT
from tests.support.sweeps import attempts_of, files_of, sweeping

FIXTURES = ROOT / "tests" / "fixtures"
SEARCHES = {1: 1, 2: 2, 3: 5}  # the version of the search that made each
each_format = pytest.mark.parametrize("version", [1, 2, 3])


@pytest.fixture(scope="module")
def run(shared_ray):
    with sweeping() as run:
        yield run


def copy_of(version, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "run")


def assert_whole(opened, version, without=()):
    expected = pl.read_ndjson(FIXTURES / f"format-{version}.jsonl").drop(without)
    assert opened.results().select(expected.columns).to_dicts() == expected.to_dicts()


@each_format
def test_a_folder_opens_whole_and_unchanged(version, tmp_path):
    before = files_of(folder := copy_of(version, tmp_path))
    opened = open_run(folder)
    assert_whole(opened, version)
    status = opened.status()
    assert status["model_tokens"] == opened.attempts()["model_tokens"].sum()
    assert (status["search_versions"], status["engines"]) == (
        [SEARCHES[version]],
        ["torch"][: version - 1],
    )
    assert (opened.manifest["format_version"], files_of(folder)) == (version, before)


@each_format
def test_a_folder_resumes_with_a_new_column_and_identity_key(version, run, tmp_path, monkeypatch):
    folder = copy_of(version, tmp_path)
    max((folder / "attempts").iterdir()).unlink()
    monkeypatch.setitem(columns.ATTEMPT_COLUMNS, "mood", pl.String)
    monkeypatch.setitem(columns.DEFAULTS, "mood", pl.lit("calm"))
    monkeypatch.setattr(attempt_log, "MERGE_AT", 2)  # so that old parts are merged with new ones
    identity = record.make_job_identity

    def with_a_new_key(job):
        return identity(job) | {"new.key": job.retry_failed}

    for module in (record, resume):
        monkeypatch.setattr(module, "make_job_identity", with_a_new_key)
    before = open_run(folder)
    assert before.status()["pending"] > 0
    assert set(before.attempts()["mood"]) == {"calm"}
    with pytest.raises(InputError, match=r"new\.key was false and is now true"):
        run(folder, retry_failed=True)
    resumed = run(folder, **{"runtime.commit_seconds": 0.1})
    assert attempts_of(before) < attempts_of(resumed)
    assert (resumed.status()["pending"], resumed.status()["stranger_parts"]) == (0, [])
    assert (resumed.manifest["format_version"], resumed.manifest["identity"]["new.key"]) == (
        3,
        False,
    )
    assert resumed.status()["engines"] == ["torch"]
    models.assert_witnesses_hold(models.load(models.GPT2), resumed.results())


@each_format
def test_the_job_that_made_a_folder_still_matches_it_and_grows_it(version, run, tmp_path):
    folder = copy_of(version, tmp_path)
    job = {**open_run(folder).manifest["job"], "runtime": {"cpus": 1, "commit_seconds": 0.1}}
    assert_whole(run(job, folder), version)
    before, states = open_run(folder), job["pairs"]["states"] + 2
    grown = run(job, folder, budget=job["budget"] + 300, **{"pairs.states": states})
    assert attempts_of(before) < attempts_of(grown)
    assert (grown.status()["states"], grown.status()["pending"]) == (states, 0)
    models.assert_witnesses_hold(models.load(models.GPT2), grown.results())


def test_a_repeat_keeps_to_the_pinned_revision_and_finds_the_same(run, tmp_path, monkeypatch):
    asked, inspect = [], stored_model.inspect_model
    monkeypatch.setattr(
        stored_model, "inspect_model", lambda s: asked.append(s.revision) or inspect(s)
    )
    origin = open_run(FIXTURES / "format-2")
    again = run(origin.location, tmp_path, **{"runtime.commit_seconds": 0.1})
    assert asked == [origin.manifest["model"]["revision"]]
    assert again.manifest["budgets"] == origin.manifest["budgets"] == [300, 900]
    assert again.pairs().equals(origin.pairs())
    assert set(again.attempts()["budget"]) == {300, 900}


def misplaced(folder, change):
    """A format-1 part as another run would have written it."""
    data = to_parquet(change(pl.read_parquet(min((folder / "attempts").iterdir()))))
    return f"-{digest(data)}.parquet", data


@pytest.mark.parametrize(
    ("commits", "change"),
    [
        ((1, 1), lambda part: part.with_columns(pl.col("rank") + 1)),
        ((1, 64), lambda part: part.with_columns(pl.col("rank") + 1)),
        ((3, 3), lambda part: part.with_columns(pl.col("order") + 12)),
        (None, lambda part: part.with_columns(order=11 - pl.col("order"))),
    ],
    ids=["same commit", "a merged part", "more pairs", "in place of ours"],
)
def test_a_mixed_folder_of_format_1_gives_no_witness(cli, tmp_path, commits, change):
    folder = copy_of(1, tmp_path)
    ending, data = misplaced(folder, change)
    for part in (folder / "attempts").iterdir() if commits is None else ():
        part.unlink()
    name = "{:010}-{:010}".format(*commits or (1, 1)) + ending
    (folder / "attempts" / name).write_bytes(data)
    done = cli("status", folder, "--json")
    assert f"{name} may be from another run" in done.err
    assert json.loads(done.out)["pending"] == 12
    assert not open_run(folder).results()["verified"].any()


def test_an_upgraded_folder_adopts_only_the_parts_that_it_had(run, tmp_path):
    folder = copy_of(1, tmp_path)
    run(folder, **{"runtime.commit_seconds": 0.1})
    ending, data = misplaced(folder, lambda part: part.with_columns(order=11 - pl.col("order")))
    (folder / "attempts" / f"{1:010}-{64:010}{ending}").write_bytes(data)
    assert_whole(opened := open_run(folder), 1)
    assert len(opened.status()["stranger_parts"]) == 1


def test_a_ladder_of_format_1_matches_its_job_file_though_its_numbers_were_text(tmp_path):
    stored = [{"method": "own:search", "k": 2, "params": {"lr": "1e-3"}}]
    manifest = json.loads((path := copy_of(1, tmp_path) / "manifest.json").read_text())
    manifest["identity"]["strategy"] = manifest["job"]["ladder"] = stored
    path.write_text(json.dumps(manifest))
    (rung,) = record.read_identity(open_run(path.parent).stored.manifest)["strategy"]
    assert (rung["params"], rung["budget"]) == ({"lr": 0.001}, None)


def test_a_newer_format_or_damaged_pairs_are_refused(tmp_path):
    folder = copy_of(1, tmp_path)
    (folder / "pairs.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"pairs\.parquet is damaged"):
        open_run(folder)
    (folder / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        open_run(folder)


def with_keys(folder, **keys):
    manifest = json.loads((path := folder / "manifest.json").read_text())
    path.write_text(json.dumps(manifest | keys))
    return folder


def test_a_manifest_of_todays_format_is_read_and_written_as_it_is():
    written = json.loads((FIXTURES / "format-3/manifest.json").read_text())
    assert json.dumps(open_run(FIXTURES / "format-3").manifest) == json.dumps(written)


def test_saving_keeps_the_keys_that_a_later_release_has_added(tmp_path):
    model = open_run(FIXTURES / "format-3").manifest["model"] | {"mood": "calm"}
    folder = with_keys(copy_of(3, tmp_path), model=model, later=[1])
    with RunDirectory(str(folder), "sweep").open_for_writing(0, threading.Event()) as writer:
        writer.save({"growth": 7})
    saved = json.loads((folder / "manifest.json").read_text())
    assert (saved["growth"], saved["later"], saved["model"]) == (7, [1], model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "later"}, "kind of run that this release does not know"),
        ({"lengths": "ten"}, "is damaged"),
        ({"layout": {"lead": None}}, "is damaged"),
        ({"job": []}, "is damaged"),
    ],
)
def test_a_manifest_that_cannot_be_understood_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        open_run(with_keys(copy_of(3, tmp_path), **keys))
