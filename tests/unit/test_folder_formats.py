"""Run folders of every format open whole, and those that cannot be trusted are refused."""

import json
import threading

import polars as pl
import pytest

from sweeper import InputError, open_run
from sweeper.config import record
from sweeper.store.directory import RunDirectory
from tests.support.old_folders import FIXTURES, assert_whole, copy_of, each_format, misplaced
from tests.support.sweeps import files_of

SEARCHES = {1: 1, 2: 2, 3: 5}  # the version of the search that made each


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
