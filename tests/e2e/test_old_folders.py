"""Run folders of every format resume and grow on GPT-2, with new columns and identity keys."""

import polars as pl
import pytest

from sweeper import InputError, open_run
from sweeper.config import record
from sweeper.planning import resume, sources
from sweeper.store import attempt_log, columns
from tests.support import models
from tests.support.old_folders import FIXTURES, assert_whole, copy_of, each_format, misplaced
from tests.support.sweeps import attempts_of, sweeping


@pytest.fixture(scope="module")
def run():
    with sweeping() as run:
        yield run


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
    asked, inspect = [], sources.inspect_model
    monkeypatch.setattr(sources, "inspect_model", lambda s: asked.append(s.revision) or inspect(s))
    origin = open_run(FIXTURES / "format-2")
    again = run(origin.location, tmp_path, **{"runtime.commit_seconds": 0.1})
    assert asked == [origin.manifest["model"]["revision"]]
    assert again.manifest["budgets"] == origin.manifest["budgets"] == [300, 900]
    assert again.pairs().equals(origin.pairs())
    assert set(again.attempts()["budget"]) == {300, 900}


def test_an_upgraded_folder_adopts_only_the_parts_that_it_had(run, tmp_path):
    folder = copy_of(1, tmp_path)
    run(folder, **{"runtime.commit_seconds": 0.1})
    ending, data = misplaced(folder, lambda part: part.with_columns(order=11 - pl.col("order")))
    (folder / "attempts" / f"{1:010}-{64:010}{ending}").write_bytes(data)
    assert_whole(opened := open_run(folder), 1)
    assert len(opened.status()["stranger_parts"]) == 1
