import errno
import json
import shutil
import threading
import time

import polars as pl
import pytest

from sweeper import InputError, RunError
from sweeper.store import attempt_log, lease
from sweeper.store.attempt_log import AttemptLog, Snapshot
from sweeper.store.budget import BudgetSchedule
from sweeper.store.columns import ATTEMPT_COLUMNS, to_parquet
from sweeper.store.directory import RunDirectory
from sweeper.store.folder import LocalFolder, retry_action
from sweeper.store.lease import Lease
from sweeper.store.outcomes import Completion
from sweeper.store.reader import read_run


def pairs(ids):
    frame = pl.DataFrame({"pair_id": list(ids)}).with_row_index("order")
    return to_parquet(frame)


def save(path, fields, data=None):
    with RunDirectory(str(path), "sweep").open_for_writing(0, threading.Event()) as writer:
        writer.save({"identity": {}, "model": {}, "lengths": [0], **fields}, data)
    return LocalFolder(path)


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "run", {"budget": 100}, pairs("abcde"))


def snapshot_of(folder):
    return Snapshot(read_run(folder))


def rows(*records):
    usual = {"model_tokens": 1, "k": 0, "budgets": "100"}
    complete = [{**usual, "pair_id": "abcde"[record["order"]], **record} for record in records]
    return pl.DataFrame(complete, schema=ATTEMPT_COLUMNS)


def log_with(folder, *commits):
    log = AttemptLog(snapshot_of(folder))
    for commit in commits:
        log.append(rows(*({"order": order, "attempt": attempt} for order, attempt in commit)))
        log.tidy()
    return log


def keys(folder):
    return snapshot_of(folder).frame(["order", "attempt"]).drop("level").rows()


def test_merging_parts_loses_and_doubles_nothing_even_when_cut_short(folder, monkeypatch):
    monkeypatch.setattr(attempt_log, "MERGE_AT", 3)
    log = log_with(folder, *([(0, n)] for n in range(11)))
    assert len(folder.names("attempts")) == 3  # of 9, 1 and 1 commits
    log.append(rows({"order": 0, "attempt": 11}))
    with monkeypatch.context() as patch:
        patch.setattr(folder, "delete", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            log.tidy()
    (folder.path / "attempts" / ".torn.tmp").write_bytes(b"PAR1")
    assert snapshot_of(folder).is_whole
    log_with(folder, [(0, 12)])
    assert keys(folder) == [(0, n) for n in range(13)]


def test_a_damaged_part_takes_with_it_only_what_was_built_on_it(folder):
    log_with(folder, [(0, 0), (1, 0)], [(0, 1)], [(0, 2), (1, 1)])
    victim = folder.path / "attempts" / folder.names("attempts")[1]
    victim.write_bytes(victim.read_bytes()[:-9])
    snapshot = snapshot_of(folder)
    assert [part.name for part in snapshot.damaged] == [f"attempts/{victim.name}"]
    assert keys(folder) == [(0, 0), (1, 0), (1, 1)]
    log = AttemptLog(snapshot)
    log.repair(snapshot)
    log.append(rows({"order": 0, "attempt": 1}))
    log.tidy()
    assert keys(folder) == [(0, 0), (1, 0), (1, 1), (0, 1)]
    assert snapshot_of(folder).is_whole
    assert folder.names("damaged") == [f"{victim.name}.damaged"]


def test_statuses_and_the_finished_prefix(folder):
    AttemptLog(snapshot_of(folder)).append(
        rows(
            {"order": 0, "attempt": 0, "witness_k": 3, "needs_budget": 500},
            {"order": 1, "attempt": 0, "error": "broke"},
            {"order": 2, "attempt": 0, "needs_budget": 101},
            {"order": 4, "attempt": 0, "witness_k": 0},
        )
    )
    view = Completion(snapshot_of(folder)).current
    statuses = ["reached", "failed", "not_reached", "pending", "reached"]
    assert (view.by_pair["status"].to_list(), view.in_curve.sum()) == (statuses, 3)
    save(folder.path, {"budget": 101, "budgets": [100, 101]})
    assert Completion(snapshot_of(folder)).current.in_curve.sum() == 2


def test_a_strangers_merged_part_hides_none_of_ours(folder, tmp_path, monkeypatch):
    other = save(tmp_path / "other", {"budget": 100}, pairs("abcde"))
    log_with(folder, [(0, 0)], [(0, 1)])
    monkeypatch.setattr(attempt_log, "MERGE_AT", 3)
    log_with(other, [(1, 0)], [(2, 0)], [(3, 0)])
    (merged,) = (other.path / "attempts").iterdir()
    shutil.copy(merged, folder.path / "attempts")
    assert [part.name for part in snapshot_of(folder).strangers] == [f"attempts/{merged.name}"]
    log_with(folder, [(0, 2)])
    assert keys(folder) == [(0, 0), (0, 1), (0, 2)]
    assert (folder.path / "attempts" / merged.name).exists()


@pytest.mark.parametrize("row", [{"order": 1, "pair_id": "z"}, {"order": 4, "attempt": 0}])
def test_a_part_of_the_same_run_about_other_pairs_is_a_stranger(tmp_path, row):
    """As from a copy of the run that grew in another way."""
    folder = save(tmp_path, {"budget": 100}, pairs("abc"))
    log_with(folder, [(0, 0)]).append(rows({"attempt": 0, **row}))
    assert (keys(folder), len(snapshot_of(folder).strangers)) == ([(0, 0)], 1)


@pytest.mark.parametrize("writes", range(3))
def test_a_kill_while_the_pairs_are_replaced_leaves_a_whole_run(folder, monkeypatch, writes):
    write, done = LocalFolder.write, []

    def dying(self, name, data, **options):
        if not name.startswith("lease"):
            if len(done) == writes:
                raise KeyboardInterrupt
            done.append(name)
        write(self, name, data, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalFolder, "write", dying)
        save(folder.path, {}, pairs("abcdef"))
    expected = "abcdef" if "manifest.json" in done else "abcde"
    assert "".join(read_run(folder).pair_ids) == expected
    save(folder.path, {})
    assert folder.read("pairs.parquet") == pairs(expected)
    assert "pairs-next.parquet" not in folder.names()


def test_a_second_driver_is_refused_until_the_first_lets_go(tmp_path):
    folder = LocalFolder(tmp_path)
    with (
        Lease(folder),
        pytest.raises(InputError, match="in use by a running driver"),
        Lease(folder),
    ):
        pass
    with Lease(folder):
        assert lease.read_live_figures(folder) == {}
    assert lease.read_live_figures(folder) is None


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
    with pytest.raises(InputError, match="on another machine"), Lease(folder):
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
    retry_action(lambda: folder.write("a", b"whole"), folder, 30, threading.Event())
    failures += range(100)
    with pytest.raises(RunError, match=r"No space left on device. What was stored is safe"):
        retry_action(lambda: folder.write("a", b"torn"), folder, 0.3, threading.Event())
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"whole")]


def test_a_budget_says_its_unit():
    schedule = BudgetSchedule.of([600, 40_000, 90_000], {"budget": 40_000, "count": 950})
    assert [(budget.amount, budget.unit) for budget in schedule.levels] == [
        (600, "model tokens"),
        (950, "tries"),
        (90_000, "model tokens"),
    ]
    assert str(schedule) == "600 model tokens, then 950 tries, then 90,000 model tokens"
    assert str(BudgetSchedule.of([600, 40_000])) == "600, then 40,000 model tokens"
