import errno
import json
import shutil
import threading
import time

import polars as pl
import pytest

from sweeper import InputError, RunError, open_run
from sweeper.results.curves import curve
from sweeper.store import lease, parts
from sweeper.store.folder import LocalFolder, retrying
from sweeper.store.lease import Lease
from sweeper.store.outcomes import finished_prefix, outcomes
from sweeper.store.parts import SCHEMA, AttemptLog, Snapshot
from tests.support import ROOT


def rows(*records):
    return pl.DataFrame(
        [{"model_tokens": 1, "k": 0, **record} for record in records], schema=SCHEMA
    )


def log_with(folder, *commits):
    log = AttemptLog(folder, Snapshot(folder))
    for commit in commits:
        log.append(rows(*({"order": order, "attempt": attempt} for order, attempt in commit)))
        log.tidy()
    return log


def keys(folder):
    return Snapshot(folder).frame(["order", "attempt"]).rows()


def test_merging_parts_loses_and_doubles_nothing_even_when_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "MERGE_AT", 3)
    folder = LocalFolder(tmp_path)
    log = log_with(folder, *([(0, n)] for n in range(11)))
    assert len(folder.names("attempts")) == 3  # of 9, 1 and 1 commits
    log.append(rows({"order": 0, "attempt": 11}))
    with monkeypatch.context() as patch:
        patch.setattr(folder, "delete", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            log.tidy()
    (tmp_path / "attempts" / ".torn.tmp").write_bytes(b"PAR1")
    assert Snapshot(folder).is_whole
    log_with(folder, [(0, 12)])
    assert keys(folder) == [(0, n) for n in range(13)]


def test_a_damaged_part_takes_with_it_only_what_was_built_on_it(tmp_path):
    folder = LocalFolder(tmp_path)
    log_with(folder, [(0, 0), (1, 0)], [(0, 1)], [(0, 2), (1, 1)])
    victim = tmp_path / "attempts" / folder.names("attempts")[1]
    victim.write_bytes(victim.read_bytes()[:-9])
    snapshot = Snapshot(folder)
    assert [part.name for part in snapshot.damaged] == [f"attempts/{victim.name}"]
    assert keys(folder) == [(0, 0), (1, 0), (1, 1)]
    log = AttemptLog(folder, snapshot)
    log.repair(snapshot)
    log.append(rows({"order": 0, "attempt": 1}))
    log.tidy()
    assert keys(folder) == [(0, 0), (1, 0), (1, 1), (0, 1)]
    assert Snapshot(folder).is_whole
    assert folder.names("damaged") == [f"{victim.name}.damaged"]


def test_statuses_and_the_finished_prefix(tmp_path):
    folder = LocalFolder(tmp_path)
    AttemptLog(folder, Snapshot(folder)).append(
        rows(
            {"order": 0, "attempt": 0, "witness_k": 3, "needs_budget": 500},
            {"order": 1, "attempt": 0, "error": "broke"},
            {"order": 2, "attempt": 0, "needs_budget": 101},
            {"order": 4, "attempt": 0, "witness_k": 0},
        )
    )
    found = outcomes(Snapshot(folder), 5, budget=100)
    assert found["status"].to_list() == ["reached", "failed", "not_reached", "pending", "reached"]
    assert finished_prefix(found) == 3
    assert finished_prefix(outcomes(Snapshot(folder), 5, budget=101)) == 2


def test_intervals_are_wilsons_and_widen_for_clusters_and_failures():
    alone = pl.DataFrame({"state_id": range(100), "k": [1] * 80 + [None] * 20, "status": "done"})
    assert curve(alone, [1]).row(0) == pytest.approx((1, 0.2, 0.1334, 0.2888), abs=1e-4)
    _, epsilon, low, high = curve(alone.with_columns(pl.col("state_id") // 10), [1]).row(0)
    assert (epsilon, low < 0.06, high > 0.5) == (0.2, True, True)
    failed = alone.with_columns(
        status=pl.when(pl.col("k").is_null()).then(pl.lit("failed")).otherwise("status")
    )
    assert curve(failed, [1]).row(0) == pytest.approx((1, 0.2, 0, 0.2888), abs=1e-4)


def test_a_second_driver_is_refused_until_the_first_lets_go(tmp_path):
    folder = LocalFolder(tmp_path)
    with (
        Lease(folder),
        pytest.raises(InputError, match="in use by a running driver"),
        Lease(folder),
    ):
        pass
    with Lease(folder):
        assert lease.live_figures(folder) == {}
    assert lease.live_figures(folder) is None


def test_a_hold_from_another_host_is_refused_while_it_beats_and_then_lapses(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)
    folder, stop = LocalFolder(tmp_path), threading.Event()

    def beat():
        folder.write(
            "lease/00000001.json", json.dumps({"host": "far", "time": time.time()}).encode()
        )

    def keep_beating():
        while not stop.wait(0.1):
            beat()

    beat()
    (thread := threading.Thread(target=keep_beating)).start()
    with pytest.raises(InputError, match="on far"), Lease(folder):
        pass
    stop.set()
    thread.join()
    with Lease(folder) as held:
        held.check()
        folder.create("lease/00000003.json", b"{}")
        with pytest.raises(RunError, match="taken over"):
            held.check()


def test_a_full_disk_is_retried_and_then_stops_cleanly(tmp_path, monkeypatch):
    folder, failures = LocalFolder(tmp_path), [1, 2]

    def sync(_):
        if failures:
            raise OSError(errno.ENOSPC, "No space left on device", failures.pop())

    monkeypatch.setattr("os.fsync", sync)
    retrying(lambda: folder.write("a", b"whole"), folder, 30, threading.Event())
    failures += range(100)
    with pytest.raises(RunError, match=r"No space left on device. What was stored is safe"):
        retrying(lambda: folder.write("a", b"torn"), folder, 0.3, threading.Event())
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"whole")]


def test_a_folder_of_format_1_opens_whole():
    fixture = ROOT / "tests" / "fixtures" / "format-1"
    run, expected = open_run(fixture), pl.read_ndjson(fixture.with_suffix(".jsonl"))
    assert run.results().select(expected.columns).to_dicts() == expected.to_dicts()
    assert run.status()["model_tokens"] == run.attempts()["model_tokens"].sum()


def test_a_newer_format_or_damaged_pairs_are_refused(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "run")
    (folder / "pairs.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"pairs\.parquet is damaged"):
        open_run(folder)
    (folder / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        open_run(folder)
